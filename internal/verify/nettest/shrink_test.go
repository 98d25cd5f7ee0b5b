package nettest

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/engine/config"
	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// shrinkingVariable makes a survivor a rank of a group that shrinks.
const shrinkingVariable = "SHUNTER_TEST_AS_SHRINKING"

// runShrinking leaves rank 0 out, and dispatches until a call fails or masks another rank.
// It never combines, so no recovery starts by itself.
func runShrinking(ctx context.Context, tell func(event)) error {
	g, err := engine.Join(ctx, engine.Settings{SetUpTimeout: time.Minute, Trace: config.Off, Shrink: true})
	if err != nil || g.Rank() == 0 {
		return err
	}
	if err := g.Recover(ctx, cluster.RecoveryOptions{Skip: []int{0}}); err != nil {
		return err
	}
	p, err := g.NewPlan(plan.Shape{TopK: 1, Experts: g.Size(), ByExpert: true, Capacity: true, Cap: 1})
	if err != nil {
		return err
	}
	alloc := func(bytes int64) mem.Span {
		s, failure := g.Alloc(bytes)
		err = errors.Join(err, failure)
		return s
	}
	p.SendTable, p.RecvTable = alloc(p.SendTableBytes()), alloc(p.RecvTableBytes())
	d := engine.Dispatch{Route: true, RowBytes: 16, Out: alloc(int64(16 * p.Rows()))}
	for tell(event{Lost: g.Lost()}); err == nil && len(g.Lost()) == 1; time.Sleep(time.Millisecond) {
		_, err = g.Dispatch(ctx, &p, &d, g.Queue())
	}
	if failure, ok := errors.AsType[*engine.Error](err); ok && errors.Is(err, engine.ErrBroken) {
		tell(event{Refused: failure.Cause})
		return nil
	}
	tell(event{Lost: g.Lost()})
	return err
}

func TestAtMostOneSideMasksTheOtherAfterARecovery(t *testing.T) {
	testenv.From(t, testenv.Full)
	t.Parallel()
	for name, c := range map[string]struct {
		hosts, masking []int
		// broken has TCP give up within 2 s, long before the deadline.
		broken bool
	}{
		"rank 0 resigns to the side that wins the tie": {hosts: []int{0, 0, 1}, masking: []int{1}},
		"rank 0 resigns to the other side":             {hosts: []int{1, 0, 1}},
		"the connections break":                        {hosts: []int{0, 0, 1}, masking: []int{1}, broken: true},
		"a broken connection proves no death":          {hosts: []int{1, 0, 1}, broken: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			network := testenv.Network(t, 2)
			j := &job{t: t, env: "SHUNTER_TIMEOUT=4s", wanted: "nothing", ranks: make([]survivor, len(c.hosts))}
			if c.broken {
				j.env = "SHUNTER_TIMEOUT=8s"
				for _, host := range network {
					if out, err := host.Command(t.Context(), "sh", "-c", "echo 2 >/proc/sys/net/ipv4/tcp_retries2").CombinedOutput(); err != nil {
						testenv.Need(t, false, "cannot shorten TCP's retries in a network namespace: "+string(out))
					}
				}
			}
			for _, host := range c.hosts {
				j.hosts = append(j.hosts, network[host])
			}
			for rank := range j.ranks {
				j.start(rank, shrinkingVariable+"=1")
			}
			j.expect([]int{0})
			network[1].IP(t, "link", "set", testenv.Interface, "down")
			for rank := 1; rank < len(j.ranks); rank++ {
				if e := j.next(rank); (e.Refused == "") != slices.Contains(c.masking, rank) {
					t.Errorf("only the ranks %v were to go on, but rank %d reports %+v", c.masking, rank, e)
				} else if c.broken && e.Refused != "" && e.Refused != diagnosis.CauseDead {
					t.Errorf("the connections of rank %d have not broken: %+v", rank, e)
				}
			}
		})
	}
}

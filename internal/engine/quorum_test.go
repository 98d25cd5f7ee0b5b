package engine

import (
	"log/slog"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
)

// Rank 1 may go on without the absent rank 2 only once it has heard from rank 0, which
// answers no status poll.
func TestAQuorumWaitsForTheAnswerOfAnEvictedRank(t *testing.T) {
	groups, err := JoinLocal(t.Context(), Settings{
		Size: 3, Device: "cpu", Heap: 1, RaiseHeap: true, Shrink: true, Timeout: 3 * time.Second,
		Getenv: variables(""), Log: slog.New(slog.DiscardHandler),
	})
	if err != nil {
		t.Fatal(err)
	}
	groups[0].health.monitor.stop()

	g := groups[1]
	p, err := g.NewPlan(plan.Shape{TopK: 1, Experts: 3, ByExpert: true, Capacity: true, Cap: 1})
	succeed(t, err)
	p.SendTable, p.RecvTable = allocWith(t, g, make([]byte, p.SendTableBytes())...), allocWith(t, g, make([]byte, p.RecvTableBytes())...)
	d := Dispatch{Route: true, RowBytes: 16, Out: allocWith(t, g, make([]byte, 16*p.Rows())...)}
	ended := make(chan error, 1)
	go func() {
		_, err := g.Dispatch(t.Context(), &p, &d, g.Queue())
		ended <- err
	}()
	// An eviction before the call would start a recovery instead.
	eventually(t, "rank 1 waits", func() bool { stalled, _ := g.control.state(); return stalled })
	g.member.Evict(0, encode(diagnosis.Diagnosis{Cause: diagnosis.CauseAbsent, Ranks: []int{0}}))
	if err := <-ended; err != nil || g.member.Evicted(2) == nil {
		t.Errorf("rank 2 was not evicted: %v", err)
	}
	for _, g := range groups {
		succeed(t, g.Close())
	}
}

package round

import (
	"fmt"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// action is a step with the round that it belongs to.
type action struct {
	layout.Step
	round int
	// relays is set in a round whose relays sum.
	relays bool
}

// modelCall is a call, and how a rank treats its receive half.
type modelCall struct {
	Combine, Direct, Split bool
	Waves                  int64
}

// program lists one rank's steps for some calls, in the order that the engine
// gives them: a receive half comes at the latest before the second next call, or
// before a call of several waves. For each call, early makes it come at once, and
// swapped lets the last call's come before the one before it.
func program(s *Scheduler, calls []modelCall, early []bool, swapped bool) (actions []action) {
	var pending [2][]action
	// relay takes the steps up to a pending call's relay, which come before any wait of a later call.
	relay := func(i int) {
		n := 1 + slices.IndexFunc(pending[i%2], func(a action) bool { return a.Op == layout.OpRelay })
		actions, pending[i%2] = append(actions, pending[i%2][:n]...), pending[i%2][n:]
	}
	finish := func(i int) {
		if mine, other := pending[i%2], pending[(i+1)%2]; len(mine) > 0 && len(other) > 0 && other[0].round < mine[0].round {
			relay(i + 1)
		}
		actions, pending[i%2] = append(actions, pending[i%2]...), nil
	}
	first := 0
	for i, m := range calls {
		var c layout.Call
		var schedule Schedule
		*c.Signature() = layout.Signature{Kind: layout.KindDispatch, Flags: layout.SumRanks | layout.SumNodes | layout.Direct.If(m.Direct), TopK: 1, RowBytes: 16}
		c.Plan.Tokens = int32(m.Waves)
		if m.Combine {
			c.Signature().Kind = layout.KindCombine
		}
		if err := s.Schedule(&c, Request{MostTokens: m.Waves, Exact: true, Split: m.Split}, &schedule); err != nil {
			panic(err)
		}
		if finish(i); c.Waves > 1 {
			finish(i + 1)
		} else if schedule.Sent == len(schedule.Steps) {
			relay(i + 1)
		}
		for n, step := range schedule.Steps {
			if a := (action{step, first + int(step.Wave), s.Nodes() > 1 && c.Signature().Relays()}); n < schedule.Sent {
				actions = append(actions, a)
			} else {
				pending[i%2] = append(pending[i%2], a)
			}
		}
		if first += int(c.Waves); early[i] {
			finish(i)
		}
	}
	if swapped {
		finish(len(calls) + 1)
	}
	finish(len(calls))
	finish(len(calls) + 1)
	return actions
}

// explore visits every interleaving of two ranks of a node, and describes a
// deadlock, or a send into a slot whose earlier round somebody has yet to read.
func explore(programs [2][]action, slots int) error {
	signalled := func(rank, done, round int, signal layout.Signals) bool {
		return slices.ContainsFunc(programs[rank][:done], func(a action) bool { return a.round == round && a.Signals&signal != 0 })
	}
	seen := map[[2]int]bool{}
	for queue := [][2]int{{}}; len(queue) > 0; queue = queue[1:] {
		at, moved := queue[0], false
		for rank, other := range [2]int{1, 0} {
			if at[rank] == len(programs[rank]) {
				continue
			}
			a, awaited := programs[rank][at[rank]], layout.SignalNode
			if a.Scope == layout.ScopeSettled {
				awaited = layout.SignalSettled
			}
			if a.Scope == layout.ScopeAll && a.relays {
				awaited = layout.SignalRelayed
			}
			if a.Op == layout.OpWait && (!signalled(rank, at[rank], a.round, awaited) || !signalled(other, at[other], a.round, awaited)) {
				continue
			}
			for reader := 0; reader < 2 && a.Signals&layout.SignalNode != 0; reader++ {
				if slices.ContainsFunc(programs[reader][at[reader]:], func(b action) bool { return b.round == a.round-slots }) {
					return fmt.Errorf("rank %d sends round %d while rank %d is in round %d", rank, a.round, reader, a.round-slots)
				}
			}
			if a.Op == layout.OpReturn && a.relays && slices.ContainsFunc(programs[other][at[other]:], func(b action) bool {
				return b.Op == layout.OpRelay && b.round <= a.round-layout.RelayBuffers
			}) {
				return fmt.Errorf("rank %d returns round %d into a relay buffer that rank %d has yet to sum", rank, a.round, other)
			}
			next := at
			next[rank]++
			if moved = true; !seen[next] {
				seen[next], queue = true, append(queue, next)
			}
		}
		if !moved && at != [2]int{len(programs[0]), len(programs[1])} {
			return fmt.Errorf("a deadlock at steps %v", at)
		}
	}
	return nil
}

// oneTokenWaves returns a scheduler whose waves have one token of 16 bytes.
func oneTokenWaves(sizes ...int) *Scheduler {
	return &Scheduler{Budget: Budget{Topology: topologyOf(sizes...)}, Room: Room{1 << 20, 1 << 20, 1 << 20}, WaveBytes: 16}
}

func TestNoSlotIsReusedTooSoon(t *testing.T) {
	calls := rapid.Custom(func(t *rapid.T) modelCall {
		return modelCall{
			Combine: rapid.Bool().Draw(t, "combine"), Direct: rapid.Bool().Draw(t, "direct"), Split: rapid.Bool().Draw(t, "split"),
			Waves: rapid.SampledFrom([]int64{1, 1, 1, 2, 3, 6}).Draw(t, "waves"),
		}
	})
	rapid.Check(t, func(t *rapid.T) {
		s := oneTokenWaves(rapid.SampledFrom([][]int{{2}, {2, 2}}).Draw(t, "nodes")...)
		s.OverlapBytes = rapid.Int64Range(0, 1).Draw(t, "overlap")
		s.Lockstep = rapid.Bool().Draw(t, "lockstep")
		calls := rapid.SliceOfN(calls, 5, 9).Draw(t, "calls")
		var programs [2][]action
		for rank := range programs {
			programs[rank] = program(s, calls, rapid.SliceOfN(rapid.Bool(), 9, 9).Draw(t, "early"), rapid.Bool().Draw(t, "swapped"))
		}
		if err := explore(programs, layout.Slots); err != nil {
			t.Fatal(err)
		}
	})
}

func TestFewerSlotsWouldNotDo(t *testing.T) {
	for _, calls := range [][]modelCall{slices.Repeat([]modelCall{{Split: true, Waves: 1}}, 6), {{Waves: 6}}} {
		p := program(oneTokenWaves(2), calls, make([]bool, len(calls)), false)
		for slots := 2; slots <= layout.Slots; slots++ {
			if err := explore([2][]action{p, p}, slots); (err == nil) != (slots == layout.Slots) {
				t.Errorf("%+v with %d slots: %v", calls, slots, err)
			}
		}
	}
}

func TestASplitSendHalfNeverWaits(t *testing.T) {
	for _, sizes := range [][]int{{2}, {2, 2}} {
		for _, kind := range []layout.Kind{layout.KindDispatch, layout.KindCombine} {
			var c layout.Call
			var s Schedule
			*c.Signature() = layout.Signature{Kind: kind, Flags: layout.SumRanks | layout.SumNodes | layout.Direct, TopK: 1, RowBytes: 16}
			err := oneTokenWaves(sizes...).Schedule(&c, Request{MostTokens: 9, Split: true}, &s)
			firstWait := slices.IndexFunc(s.Steps, func(step layout.Step) bool { return step.Op == layout.OpWait })
			if err != nil || firstWait != s.Sent || s.Steps[len(s.Steps)-2].Last == 0 || c.Options&layout.InPlace != 0 {
				t.Errorf("nodes %v, kind %d: %+v, options %b, %v", sizes, kind, s, c.Options, err)
			}
		}
	}
}

package simulation

import (
	"slices"

	"github.com/shunter-ep/shunter/internal/command/support/workload"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/verify/reference"
)

// mostHidden makes a few tokens a message of several pieces.
const mostHidden = 16 << 10

var pool = workload.NewRows(1, mostHidden)

// layer is a dispatch and its combine, with a count first if it has exact sizing.
type layer struct {
	number int
	shape  plan.Shape
	hidden int
	split  bool
	// refuser is a rank that refuses the dispatch, which ends the layer, or -1.
	refuser int
	// ids are what the ranks pass. Those of the reference leave out lost ranks' experts.
	ids  [][]int64
	want *reference.Layer
	rows *workload.Rows
}

// action is one call of the script, which all ranks follow.
type action struct {
	*layer
	kind layout.Kind
}

// drawNodes returns the node of each rank of a small group.
func drawNodes(w *world) (nodes []int) {
	size, equal := 1+w.IntN(3), w.oneIn(2)
	for node := range pick(w, 1, 2, 2, 2, 2, 3, 3, 4) {
		if !equal {
			size = 1 + w.IntN(3)
		}
		nodes = append(nodes, slices.Repeat([]int{node}, size)...)
	}
	if len(nodes) == 1 {
		return []int{0, 0}
	}
	if w.oneIn(4) {
		w.Shuffle(len(nodes), func(i, j int) { nodes[i], nodes[j] = nodes[j], nodes[i] })
	}
	return nodes
}

// drawFirstRound mostly starts just before a counter or a tag wraps.
func drawFirstRound(w *world) layout.Round {
	return pick[layout.Round](w, 100, 1<<13, 1<<31, 1<<31, 0, 0) - layout.Round(1+w.IntN(8))
}

func drawLayer(w *world, t *round.Topology, number int, shrinks bool) *layer {
	ranks, most := t.Ranks(), 1+w.IntN(5)
	l := &layer{number: number, hidden: pick(w, 8, 8, 24), split: w.oneIn(2), refuser: -1}
	s := plan.Shape{TopK: 1 + w.IntN(3), Experts: min(ranks+w.IntN(2*ranks), 64), ByExpert: w.oneIn(2), Capacity: w.oneIn(2)}
	s.Tree = plan.Tree{Ranks: w.oneIn(2), ByLastChoice: w.oneIn(2)}
	s.Tree.Nodes = !w.oneIn(3)
	if shrinks {
		// Only a call without partial sums can do without a rank.
		s.ByExpert, s.Capacity, s.Tree.Ranks, s.Tree.Nodes = true, true, false, false
	}
	switch {
	case ranks > 64:
		most = 2
	case ranks <= 3 && w.oneIn(30):
		l.hidden, most = mostHidden, 8
	}
	if s.Capacity {
		s.Cap = most * pick(w, 1, 1, 3)
		if rank := w.IntN(ranks); w.oneIn(8) && !t.Lost(rank) && !shrinks {
			l.refuser = rank
		}
	}
	l.shape, l.rows = s, pool.With(w.Uint64(), l.hidden)
	l.want = &reference.Layer{Ranks: ranks, Experts: s.Experts, TopK: s.TopK, NodeOf: t.Node, ByExpert: s.ByExpert, Tree: reference.Tree(s.Tree)}
	routing := workload.Routing{Seed: w.Uint64(), Experts: s.Experts, TopK: s.TopK, Dropped: 0.1}
	for rank := range ranks {
		var ids []int64
		if !t.Lost(rank) {
			ids = routing.IDs(rank, pick(w, most, w.IntN(most+1)))
		}
		served := slices.Clone(ids)
		for i, id := range ids {
			if id >= 0 && t.Lost(l.want.RankOf(id)) {
				served[i] = -1
			}
		}
		l.ids, l.want.IDs = append(l.ids, ids), append(l.want.IDs, served)
	}
	return l
}

// drawScript returns the calls of that many layers, of which two at a time take turns.
func drawScript(w *world, t *round.Topology, layers int, shrinks bool) (script []action) {
	var batches [2][]action
	for number := 0; number < layers || len(batches[0])+len(batches[1]) > 0; {
		batch := &batches[w.IntN(2)]
		if len(*batch) == 0 && number < layers {
			l := drawLayer(w, t, number, shrinks)
			*batch = []action{{l, layout.KindCount}, {l, layout.KindDispatch}, {l, layout.KindCombine}}
			if number++; l.refuser >= 0 {
				*batch = (*batch)[1:2]
			} else if l.shape.Capacity {
				*batch = (*batch)[1:]
			}
		}
		if len(*batch) > 0 {
			script, *batch = append(script, (*batch)[0]), (*batch)[1:]
		}
	}
	return script
}

// signature returns the part of the call that all ranks share, before it is scheduled.
func (a action) signature() layout.Signature {
	signature := a.shape.Signature(a.want.Ranks)
	if signature.Kind = a.kind; a.kind != layout.KindCount {
		signature.RowBytes = int32(2 * a.hidden)
	}
	return signature
}

// drawScheduler returns one whose slots are so small that many calls take waves.
func drawScheduler(w *world, t *round.Topology, script []action, shrinks bool) *round.Scheduler {
	s := &round.Scheduler{
		Budget: round.Budget{Topology: t, Granule: 1024, HostMailbox: true}, Room: round.Room{Slot: 256 << w.IntN(5), Wire: 512 << w.IntN(6), Relay: 256 << w.IntN(6)},
		Lockstep: w.oneIn(4), WaveBytes: pick[int64](w, 0, 0, 32), Shrinks: shrinks,
		OverlapBytes: pick[int64](w, 0, 1, 64),
	}
	tight := func() bool { return slices.ContainsFunc(script, func(a action) bool { return !fits(s, a) }) }
	// Each part grows until it is enough, beside later ones that are ample.
	least := s.Room
	s.Room = round.Room{Slot: planeBytes, Wire: planeBytes, Relay: planeBytes}
	for part, bytes := range []*int64{&s.Room.Slot, &s.Room.Wire, &s.Room.Relay} {
		for *bytes = []int64{least.Slot, least.Wire, least.Relay}[part]; tight(); {
			*bytes *= 2
		}
	}
	return s
}

// fits reports whether a call has room. One with long rows needs it for a whole
// message of several pieces.
func fits(s *round.Scheduler, a action) bool {
	var c layout.Call
	*c.Signature() = a.signature()
	return s.Schedule(&c, round.Request{MostTokens: 8}, new(round.Schedule)) == nil && (a.hidden < mostHidden || c.Waves == 1)
}

package simulation

import (
	"fmt"
	"io"
	"math/rand/v2"
	"runtime/debug"

	"github.com/shunter-ep/shunter/internal/protocol/round"
)

// history is one seed's life of a group.
type history struct {
	seed uint64
	// nodes has the node of each rank, or is nil to leave that to the seed.
	nodes []int
	log   io.Writer
}

// play returns the history's digest, and counts what it has met in seen.
func (h history) play(m *memory, seen map[string]int) (digest uint64, err error) {
	w := &world{Rand: rand.New(rand.NewPCG(h.seed, 0)), log: h.log, seen: seen}
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case violation:
			err = fmt.Errorf("seed %d, at %v: %s", h.seed, w.now, cause)
		default:
			err = fmt.Errorf("seed %d crashed at %v: %v\n%s", h.seed, w.now, cause, debug.Stack())
		}
	}()
	layers := 2
	if h.nodes == nil {
		h.nodes, layers = drawNodes(w), 2+w.IntN(3)
	}
	whole, first, fates := round.NewTopology(h.nodes), drawFirstRound(w), make(fates, len(h.nodes))
	// A group that shrinks links all ranks of different nodes, which for a large one takes too much memory.
	shrinks := w.oneIn(5) && len(h.nodes) <= 64
	if shrinks {
		whole, layers = whole.WithStandbys(), 2*layers
	}
	for t, recoveries := whole, 0; ; recoveries++ {
		g := newGroup(w, m, t, recoveries, first, layers, shrinks)
		g.drawFaults(shrinks || w.oneIn(2+2*recoveries))
		w.runUntil(g.over, 100*timeout)
		if shrinks {
			g.checkSafePoint()
			return w.digest, nil
		}
		g.checkWarnings()
		if !g.inTrouble() {
			if recoveries > 0 && len(g.live) < len(fates) {
				seen["endings without some ranks"]++
			}
			return w.digest, nil
		}
		side := firstSide + fate(recoveries)
		fates.update(g, side)
		// Ranks that are frozen, or were cut off before, make no further calls here.
		winner, ok := fates.vote(w)
		if !ok || winner != member && (winner != side || !g.partitioned) {
			seen["endings without a quorum"]++
			return w.digest, nil
		}
		t, first, layers = whole.Without(fates.regroup(winner)), g.detach(), 2
		seen["recoveries"]++
	}
}

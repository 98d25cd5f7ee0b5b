package cpu

import (
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// Rows reach another core fastest through a cache that the two share. Where they
// share none, as on the dies of a large CPU, each line must first be taken back
// from its last reader, and stores that bypass the cache are several times faster.
// Threads move and virtual machines hide their caches, so a rank times both.

const (
	// timedBytes is the least that a step must write for its time to tell.
	timedBytes = 64 << 10
	// trialSteps is how often a step tries the way that seems slower.
	trialSteps = 64
	// streamGain is by how much streaming must win, since its reader goes to memory.
	streamGain = 1.5
	// mostRise bounds what one step, which may have lost its core, adds to a cost.
	mostRise = 1.5
)

// storePolicy chooses how one kind of step writes to slots.
type storePolicy struct {
	work  storeWork
	steps uint
	// cached and streamed are the latest costs in ns per byte, or 0 before the first.
	cached, streamed float64
}

// storeWork has what must be equal for two steps' costs to compare.
type storeWork struct {
	rowBytes int32
	cast     layout.Cast
}

// streams reports whether the next step should bypass the cache.
func (p *storePolicy) streams(work storeWork) bool {
	if work != p.work {
		*p = storePolicy{work: work}
	}
	// The ways take turns until the slots have had readers.
	if p.steps++; p.steps <= 2*layout.Slots {
		return p.steps%2 == 1
	}
	return (p.cached > streamGain*p.streamed) != (p.steps%trialSteps == 0)
}

func (p *storePolicy) note(streamed bool, bytes int64, took time.Duration) {
	if bytes < timedBytes {
		return
	}
	cost, now := &p.cached, float64(took)/float64(bytes)
	if streamed {
		cost = &p.streamed
	}
	if *cost != 0 {
		now = min(now, mostRise**cost)
	}
	*cost = now
}

// run has a step write up to that many rows to slots. The step returns how many it wrote.
func (p *storePolicy) run(c *layout.Call, most int64, write func(stream bool) (rows int64)) {
	signature := c.Signature()
	if large := streams(c, most); large || most*int64(signature.RowBytes) < timedBytes {
		write(large)
		return
	}
	stream, start := p.streams(storeWork{signature.RowBytes, signature.Cast}), time.Now()
	rows := write(stream)
	p.note(stream, rows*int64(signature.RowBytes), time.Since(start))
}

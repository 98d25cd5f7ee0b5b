package engine

import (
	"sync"
	"sync/atomic"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/network/proxy"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
)

// control is the host's side of the control block: the words through which the host and the
// device's steps report failures and lost ranks to each other. Its methods do not need the
// group's lock.
type control struct {
	*rankInfo
	// block is nil once its memory may be unmapped. Code that does not hold the group's lock
	// reaches it through the method with.
	block atomic.Pointer[layout.ControlBlock]
	// proxy is that of the epoch, or nil on one node.
	proxy atomic.Pointer[proxy.Proxy]

	// mu guards writes to the block, and the fields below. It is held only briefly.
	mu sync.Mutex
	// aborted is set once Close or a diagnosis has ended all waits.
	aborted bool
	// evicted has the ranks that any rank, or this rank's caller, has evicted in this epoch.
	// It only grows, and may be read without mu.
	evicted layout.RankSet
	// expelled is set if the other ranks have evicted this one.
	expelled bool
	// mirror is the caller's copy of the mask of lost ranks, if it has asked for one.
	mirror []int32
}

// with calls f under mu with the control block, unless the block has been unmapped.
func (c *control) with(f func(*layout.ControlBlock)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if block := c.block.Load(); block != nil {
		f(block)
	}
}

// abort ends every wait, until a recovery.
func (c *control) abort() {
	c.with(func(block *layout.ControlBlock) {
		c.aborted = true
		atomic.StoreUint32(&block.Abort, 1)
	})
}

// withdrawAbort undoes an abort that the device has raised. It keeps one from Close or from a
// diagnosis.
func (c *control) withdrawAbort() {
	c.with(func(block *layout.ControlBlock) {
		if !c.aborted {
			atomic.StoreUint32(&block.Abort, 0)
		}
	})
}

// reset prepares the control block for the first round of an epoch. Only a refusal that has
// yet to be collected is kept.
func (c *control) reset(block *layout.ControlBlock) {
	c.block.Store(block)
	none := func(int) bool { return false }
	active := c.scheduler.ActiveMask(c.rank, none)
	active.Number = uint32(c.member.Epoch())
	c.with(func(b *layout.ControlBlock) {
		*b = layout.ControlBlock{Refusals: b.Refusals, Collected: b.Collected, Refusal: b.Refusal, ActiveMask: active}
		c.scheduler.ChooseRelays(b, c.rank, none)
		c.aborted, c.evicted, c.expelled = false, layout.RankSet{}, false
		c.updateMirror()
	})
}

// Troubled reports whether a round has failed, or a refusal has yet to be returned to the
// caller. It changes nothing, and does not wait for a call in progress.
func (c *control) Troubled() (troubled bool) {
	c.with(func(b *layout.ControlBlock) {
		troubled = atomic.LoadUint32(&b.Failed) != 0 || atomic.LoadUint32(&b.Refusals) != atomic.LoadUint32(&b.Collected)
	})
	return troubled
}

// undiagnosed returns an error if a round has failed. The error does not give the cause.
func (c *control) undiagnosed() (err error) {
	c.with(func(b *layout.ControlBlock) {
		if atomic.LoadUint32(&b.Failed) != 0 {
			err = &Error{causes: []error{ErrBroken}, message: "a round has failed; the call that another thread is making returns the cause, or recovers the group"}
		}
	})
	return err
}

// state reports whether a wait is taking long, and whether the group is broken.
func (c *control) state() (stalled, broken bool) {
	c.with(func(b *layout.ControlBlock) {
		stalled, broken = atomic.LoadUint32(&b.Stall.Waiting) != 0, b.Broken()
	})
	return stalled, broken
}

// evict takes a rank out of this rank's waits and sums.
func (c *control) evict(rank int, byOthers bool) {
	presence := c.member.Peer(rank).Presence
	dead := presence == cluster.Dead
	if p := c.proxy.Load(); p != nil {
		p.Drop(rank, dead || presence == cluster.Closed)
	}
	c.with(func(b *layout.ControlBlock) {
		c.expelled = c.expelled || byOthers && rank == c.rank
		c.evicted.Add(rank)
		if dead {
			b.Dead.Add(rank)
		}
		masked := func(rank int) bool { return c.expelled || c.evicted.Has(rank) }
		// The relays change before the mirror does. A caller that sees a rank masked can then
		// rely on its next dispatch not going through that rank.
		c.scheduler.ChooseRelays(b, c.rank, masked)
		c.updateMirror()
		active := c.scheduler.ActiveMask(c.rank, masked)
		b.ActiveMask.Merge(&active)
	})
}

// hasEvicted reports whether any rank has been evicted in this epoch.
func (c *control) hasEvicted() bool {
	return atomic.LoadUint32(&c.block.Load().ActiveMask.Evicted) != 0
}

// updateMirror writes the mask of lost ranks to the mirror. The caller holds mu.
func (c *control) updateMirror() {
	for rank := range c.mirror {
		var lost int32
		if c.isLost(c.scheduler.Topology, rank) {
			lost = 1
		}
		atomic.StoreInt32(&c.mirror[rank], lost)
	}
}

// Lost returns the ranks that the group goes on without, in ascending order. A rank that the
// others have evicted goes on without all of them.
func (c *control) Lost() (ranks []int) {
	topology := c.Topology()
	c.mu.Lock()
	defer c.mu.Unlock()
	for rank := range c.size {
		if c.isLost(topology, rank) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// Lacking returns the tokens that have an expert on a lost rank, given their ids.
func (c *control) Lacking(ids []int64, topK, experts int) (tokens []int) {
	var lost layout.RankSet
	for _, rank := range c.Lost() {
		lost.Add(rank)
	}
	for i, id := range ids {
		token := i / topK
		if id >= 0 && id < int64(experts) && lost.Has(layout.OwnerOf(int(id), c.size, experts)) && (tokens == nil || tokens[len(tokens)-1] != token) {
			tokens = append(tokens, token)
		}
	}
	return tokens
}

// isLost reports whether this rank goes on without another. The caller holds mu.
func (c *control) isLost(t *round.Topology, rank int) bool {
	if c.expelled {
		return rank != c.rank
	}
	return t.Lost(rank) || c.evicted.Has(rank)
}

// setMirror keeps the mask of lost ranks in those words from now on.
func (c *control) setMirror(words []int32) {
	c.with(func(*layout.ControlBlock) {
		c.mirror = words
		c.updateMirror()
	})
}

// forget is called before the block is unmapped.
func (c *control) forget() { c.with(func(*layout.ControlBlock) { c.block.Store(nil) }) }

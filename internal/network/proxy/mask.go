package proxy

import (
	"errors"
	"sync/atomic"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// This is the proxy's part in a group that shrinks.

var errMasked = errors.New("the rank is masked")

// noteAbsence writes into a round's headers which ranks of this node the proxy has not
// waited for. The source ranks then know whose rows are missing.
func (m *Machine) noteAbsence(n layout.Round) {
	g := &m.group
	if active := &g.ControlBlock.At(0).ActiveMask; g.Shrinks != 0 && atomic.LoadUint32(&active.Degraded) != 0 {
		absence := g.Absence(active, g.Node)
		for i := range m.links {
			g.SendDescriptors.At(i*layout.Slots + n.Slot()).Header.Fixed.Absence = absence
		}
	}
}

// dropMasked stops sending to masked ranks. A masked rank that wakes may still write the
// messages that it had yet to send. So its link is shut before this rank sends the round
// that frees the slot of the first such message.
func (m *Machine) dropMasked() {
	controlBlock := m.group.ControlBlock.At(0)
	for i := 0; atomic.LoadUint32(&controlBlock.ActiveMask.Evicted) != 0 && i < len(m.links); i++ {
		l := &m.links[i]
		if l.outdated || !controlBlock.ActiveMask.Excluded.Has(l.rank) {
			continue
		}
		l.down, l.outdated = true, int32(m.next-l.oldest) > 2 && atomic.LoadUint32(&controlBlock.ActiveMask.Alone) == 0
		if l.outdated {
			m.shutAll(l)
		}
	}
}

// Drop must come before the device learns that a rank is masked, or that this one is and so
// goes on without all. The device then reuses slots whose messages that rank has yet to get.
// An unfinished write would bring it a later round's bytes, so its link is shut. gone says that
// the rank has died or has closed the group.
func (m *Machine) Drop(rank int, gone bool) {
	for i := range m.links {
		if l := &m.links[i]; l.rank == rank || rank == int(m.group.Rank) {
			if l.down, l.gone = true, l.gone || gone; l.writes > 0 || l.unsettled != 0 {
				m.shutAll(l)
			}
		}
	}
}

// shutAll shuts a masked rank's link. If that would close the ports, it is done only for a rank that
// may still be running, and the monitor then fails the group.
func (m *Machine) shutAll(l *link) {
	if !m.sharedPorts {
		m.shutRails(l)
		return
	}
	if l.gone {
		return
	}
	atomic.CompareAndSwapUint32(&m.group.ControlBlock.At(0).Unshut, 0, uint32(l.rank)+1)
	for i := range m.links {
		m.links[i].down = true
		m.shutRails(&m.links[i])
	}
}

func (m *Machine) shutRails(l *link) {
	for rail := range l.rails {
		// Marking the rail as broken first keeps its failure from being reported.
		if l.broken |= 1 << rail; !l.shut.has(rail) && m.network.Shut(l.rank, rail, errMasked) == nil {
			l.shut |= 1 << rail
		}
	}
}

// A drop asks whoever drives the machine to call its Drop.
type drop struct {
	rank int
	gone bool
	done chan struct{}
}

// Drop is that of the Machine. Any goroutine may call it. It waits while the proxy is paused,
// and does nothing once it is closed.
func (p *Proxy) Drop(rank int, gone bool) {
	p.dropping.Lock()
	defer p.dropping.Unlock()
	d := &drop{rank, gone, make(chan struct{})}
	p.drop.Store(d)
	p.wake()
	p.handOver()
	select {
	case <-d.done:
	case <-p.closed:
	}
}

func (p *Proxy) serveDrop() {
	if d := p.drop.Load(); d != nil {
		p.machine.Drop(d.rank, d.gone)
		p.drop.Store(nil)
		close(d.done)
	}
}

// landedLate ends this rank's waits, since a write has landed in a slot that may be in use again.
func (m *Machine) landedLate() { atomic.StoreUint32(&m.group.ControlBlock.At(0).Abort, 1) }

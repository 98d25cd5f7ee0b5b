package proxy

import (
	"errors"
	"sync/atomic"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// This is the proxy's part in a group that shrinks.

var errMasked = errors.New("the rank is masked")

// noteAbsence tells the homes of a round's rows which ranks of this node it has not waited for.
func (m *Machine) noteAbsence(n layout.Round) {
	g := &m.group
	if active := &g.ControlBlock.At(0).ActiveMask; g.Shrinks != 0 && atomic.LoadUint32(&active.Degraded) != 0 {
		absence := g.Absence(active, g.Node)
		for i := range m.links {
			g.SendDescriptors.At(i*layout.Slots + n.Slot()).Header.Fixed.Absence = absence
		}
	}
}

// dropMasked stops sending to masked ranks. One that wakes may still send the messages that
// it owes, so its link is shut before the round is sent that frees the first one's slot.
func (m *Machine) dropMasked() {
	controlBlock := m.group.ControlBlock.At(0)
	for i := 0; atomic.LoadUint32(&controlBlock.ActiveMask.Evicted) != 0 && i < len(m.links); i++ {
		l := &m.links[i]
		if l.outdated || !controlBlock.ActiveMask.Excluded.Has(l.rank) {
			continue
		}
		l.down, l.outdated = true, int32(m.next-l.oldest) > 2 && atomic.LoadUint32(&controlBlock.ActiveMask.Alone) == 0
		for rail := 0; l.outdated && !m.sharedPorts && rail < len(l.rails); rail++ {
			// With the rail given up first, its failure is no news.
			if l.broken |= 1 << rail; m.network.Shut(l.rank, rail, errMasked) == nil {
				l.shut |= 1 << rail
			}
		}
	}
}

// landedLate ends this rank's waits, since a write has landed in a slot that may be in use again.
func (m *Machine) landedLate() { atomic.StoreUint32(&m.group.ControlBlock.At(0).Abort, 1) }

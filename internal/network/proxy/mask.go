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
		for rail := 0; l.outdated && !m.sharedPorts && rail < len(l.rails); rail++ {
			// Marking the rail as broken first keeps its failure from being reported.
			if l.broken |= 1 << rail; m.network.Shut(l.rank, rail, errMasked) == nil {
				l.shut |= 1 << rail
			}
		}
	}
}

// landedLate ends this rank's waits, since a write has landed in a slot that may be in use again.
func (m *Machine) landedLate() { atomic.StoreUint32(&m.group.ControlBlock.At(0).Abort, 1) }

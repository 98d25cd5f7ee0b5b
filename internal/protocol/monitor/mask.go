package monitor

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// In a group that shrinks, a rank that would break a round is masked instead. Any rank
// may mask one that has left of its own accord. One that is late, silent or dead may be
// going on beyond a partition, so only a coordinator masks it, and only with a quorum.

const (
	// catchUpTime is how long after a mask no other rank is masked for being late. A rank that
	// was waiting for the masked one is late for the next round, through no fault of its own.
	// The time must leave room for two diagnoses within DiagnosisTime.
	catchUpTime = 2 * time.Second
	// QuorumTime bounds Host.CheckQuorum. With longestPoll it must fit into DiagnosisTime.
	QuorumTime = time.Second
)

func (m *Machine) masked(rank int) bool { return m.Shrink && m.host.Masked(rank) }

// followMasks applies the masks that any rank has published, and reports whether more is
// likely to happen soon.
func (m *Machine) followMasks() (unsettled bool) {
	// The device may be the first to learn that a rank of the node has masked this one.
	if atomic.LoadUint32(&m.control().ActiveMask.Alone) != 0 && !m.masked(m.rank) {
		m.host.Mask(m.rank)
	}
	var highest Readiness
	for rank := range m.size {
		p := m.gossip.Peer(rank)
		if p.Masked && !m.masked(rank) {
			m.host.Mask(rank)
			m.maskedAt = m.now
		}
		if m.masked(rank) {
			unsettled = true
		} else if p.State != Lost {
			unsettled, highest = unsettled || p.gone(), max(highest, p.Readiness)
		}
	}
	return m.answerReadiness(highest) || unsettled
}

// publishMask tells all ranks that some are masked, with the diagnosis as the reason.
func (m *Machine) publishMask(d *diagnosis.Diagnosis, ranks ...int) {
	fresh := false
	for _, rank := range ranks {
		fresh = m.gossip.PublishMask(rank, d) || fresh
	}
	if fresh {
		m.host.WarnOfLoss(d)
	}
}

// neededAndGone returns the ranks in a state that a long wait needs, as senders or as
// relays, once their last messages have had time to arrive.
func (m *Machine) neededAndGone(wait diagnosis.Wait, state PeerState) (ranks []int) {
	if wait.State != diagnosis.Waiting || !m.follows(wait) {
		return nil
	}
	for missed := range wait.Missing.Below(m.size) {
		for _, rank := range [...]int{missed, int(m.Tables.Peers.At(missed).Via)} {
			if m.peer(rank).State == state && (!m.remote(rank) || m.now-m.since >= remoteGrace) && !slices.Contains(ranks, rank) {
				ranks = append(ranks, rank)
			}
		}
	}
	return ranks
}

// maskClosed masks the ranks that a long wait needs and that have left. Some ranks may be
// waiting for one that only this rank's caller has masked, so they are told of it.
func (m *Machine) maskClosed(wait diagnosis.Wait) {
	for rank := range m.size {
		if m.masked(rank) && !m.gossip.Peer(rank).Masked {
			m.publishMask(&diagnosis.Diagnosis{Cause: diagnosis.CauseMasked, Ranks: []int{rank}, Position: wait.Position}, rank)
		}
	}
	for _, rank := range m.neededAndGone(wait, Closed) {
		m.publishMask(&diagnosis.Diagnosis{Cause: diagnosis.CauseClosed, Ranks: []int{rank}, Position: wait.Position}, rank)
	}
}

// overdue reports whether a wait goes on past its deadline, so that a mask can end it.
func (m *Machine) overdue(wait diagnosis.Wait) bool {
	return m.Shrink && wait.State == diagnosis.Waiting && m.follows(wait) && m.now-m.since+layout.StallNs >= m.Timeout
}

// needsMask reports whether it is time to ask the coordinator for a mask, again.
func (m *Machine) needsMask(wait diagnosis.Wait) bool {
	interval := shortPoll
	if m.explained {
		// This side had no quorum, which it may get if a rank wakes.
		interval = longestTick
	}
	age := m.now - m.opened
	return m.overdue(wait) && age >= shortPoll || (m.answered == 0 || age >= interval) && m.neededAndGone(wait, Dead) != nil
}

// maskDead masks dead ranks without waiting for a deadline. Only the coordinator calls it.
// Without a quorum the dead count as cut off, and the waits go on until their deadline.
func (m *Machine) maskDead(r *result) {
	d := &diagnosis.Diagnosis{Cause: diagnosis.CauseDead, Ranks: r.dead, Position: r.diagnosis.Position, Timeout: r.diagnosis.Timeout}
	m.maskWithQuorum(r.poll, d, d.Ranks, func() {
		if r.final {
			m.gossip.PublishDiagnosis(d)
			return
		}
		d.Cause = diagnosis.CauseFrozen
		m.report(r.poll, d)
	})
}

// maskCulprits masks the ranks at fault once a wait has failed or is overdue. Only the
// coordinator calls it. It breaks the group if that cannot go on without them.
func (m *Machine) maskCulprits(r *result) {
	d := &r.diagnosis
	switch {
	case r.failed:
		// A call that cannot do without a rank has failed, most likely for a mask.
		for rank := range m.size {
			if reason := m.gossip.MaskReason(rank); reason != nil {
				step := d.Position
				*d = *reason
				d.Position = step
				break
			}
		}
		m.gossip.PublishDiagnosis(d)
	case m.maskedAt != 0 && m.now-m.maskedAt < catchUpTime:
		m.gossip.PublishFinding(Finding{Poll: r.poll})
	case d.Cause == diagnosis.CauseMismatch:
		m.gossip.PublishDiagnosis(d)
	case d.Cause == diagnosis.CauseLink:
		m.maskWithQuorum(r.poll, d, d.Ranks[:1], func() { m.gossip.PublishDiagnosis(d) })
	default:
		m.maskWithQuorum(r.poll, d, d.Ranks, func() { m.gossip.PublishDiagnosis(d) })
	}
}

// maskWithQuorum masks the culprits and ends a poll, if the ranks that have answered it
// may go on without them.
func (m *Machine) maskWithQuorum(poll uint64, d *diagnosis.Diagnosis, culprits []int, otherwise func()) {
	var side, leaving []int
	for rank := range m.size {
		switch p := m.gossip.Peer(rank); {
		case p.Poll < poll || p.gone():
		case slices.Contains(culprits, rank) || m.masked(rank):
			leaving = append(leaving, rank)
		default:
			side = append(side, rank)
		}
	}
	m.checkingQuorum = true
	m.host.CheckQuorum(side, leaving, func(ok bool) {
		switch m.checkingQuorum = false; {
		case m.failed || m.gossip.Peer(m.rank).Masked || m.concluded >= poll:
			// This rank stood still for so long that another has concluded the poll.
		case ok:
			m.publishMask(d, culprits...)
			m.gossip.PublishFinding(Finding{Poll: poll})
		default:
			otherwise()
		}
	})
}

// maskSelf is for a rank whose caller has given up, or whose device has failed.
func (m *Machine) maskSelf(wait diagnosis.Wait) {
	d := diagnosis.Diagnosis{Cause: diagnosis.CauseCancelled, Ranks: []int{m.rank}, Position: wait.Position}
	if m.device != "" {
		d.Cause, d.Detail = diagnosis.CauseDevice, m.device
	}
	m.publishMask(&d, m.rank)
}

// watchAlone is all that the monitor of a masked rank does. What fails on that rank now
// is no concern of the others.
func (m *Machine) watchAlone() {
	for rank := range m.size {
		// Host.Mask has ended this rank's writes to other nodes.
		if p := m.gossip.Peer(rank); m.remote(rank) || p.Masked || p.gone() || m.masked(rank) {
			m.control().Out.Add(rank)
		}
	}
	wait, ok := LatestWait(m.Tables)
	failed := ok && wait.State >= diagnosis.Expired
	if !failed && len(m.requests) == 0 {
		return
	}
	d := m.reasonForMask(m.rank)
	if m.reply(d); failed {
		d.Position = wait.Position
		m.fail(&d)
	}
}

// reasonForMask says why a rank is masked. If no reason has been published, only this rank's caller knows of the mask.
func (m *Machine) reasonForMask(rank int) diagnosis.Diagnosis {
	if reason := m.gossip.MaskReason(rank); reason != nil {
		return *reason
	}
	return diagnosis.Diagnosis{Cause: diagnosis.CauseMasked, Ranks: []int{rank}}
}

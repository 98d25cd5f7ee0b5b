package monitor

import "github.com/shunter-ep/shunter/internal/protocol/diagnosis"

// Gossip is the state that the ranks share over the control plane. What one rank
// publishes holds for itself at once, and in time for every rank that it can reach. No
// method blocks, and what a method returns must not be changed.
type Gossip interface {
	// Peer returns what is known of a rank, this one included.
	Peer(rank int) Peer
	// SameProcess reports whether a rank runs in this rank's process.
	SameProcess(rank int) bool

	// LatestPoll returns the highest poll that any rank has answered, or 0.
	LatestPoll() uint64
	// Answer replaces this rank's status. Answering the poll after the latest opens it.
	Answer(poll uint64, s Status)
	// Status returns a rank's latest answer, if it has given one.
	Status(rank int) (_ Status, ok bool)

	// Finding returns the finding of the latest poll that has one, if that poll is later than
	// after.
	Finding(after uint64) (_ Finding, ok bool)
	// PublishFinding gives all ranks a finding, and reports whether this rank knew none for
	// that poll.
	PublishFinding(f Finding) bool

	// Trouble returns the highest Trouble that any rank has published.
	Trouble() Trouble
	// PublishTrouble gives all ranks a Trouble, and reports whether it is higher than any
	// known here.
	PublishTrouble(t Trouble) bool

	// Diagnosis returns the first published diagnosis to have arrived here, or nil.
	Diagnosis() *diagnosis.Diagnosis
	PublishDiagnosis(d *diagnosis.Diagnosis)

	// MaskReason returns why a rank is masked, or nil unless its Peer says that it is.
	MaskReason(rank int) *diagnosis.Diagnosis
	// PublishMask reports whether the rank was not yet known to be masked.
	PublishMask(rank int, reason *diagnosis.Diagnosis) bool

	// PublishReadiness raises this rank's Readiness.
	PublishReadiness(r Readiness)
}

// Host is the rest of the monitor's own rank. No method blocks, or calls the Machine.
type Host interface {
	// Describe adds what the control block does not show to a status: the Call and the Network.
	Describe(t *diagnosis.RankStatus)
	// Fail ends the rank's waits, with the error that a diagnosis gives. It is called once.
	Fail(d *diagnosis.Diagnosis)
	// WarnOfDelay and WarnOfLoss log a diagnosis that does not break the group.
	WarnOfDelay(d *diagnosis.Diagnosis)
	WarnOfLoss(d *diagnosis.Diagnosis)

	// The rest is only for a group that shrinks.

	// Mask takes a rank out of this rank's waits and sums.
	Mask(rank int)
	// Masked reports whether Mask, or this rank's caller, has done that in this epoch.
	Masked(rank int) bool
	// SafePointsPassed counts the safe points that this rank's caller has passed in this
	// epoch.
	SafePointsPassed() uint64
	// CheckQuorum finds out, within QuorumTime, whether the ranks in side may go on without
	// the others. The ranks in leaving are in touch with the side, and will learn that they
	// are masked. The driver later calls done, which must not overlap with a method of the
	// Machine.
	CheckQuorum(side, leaving []int, done func(ok bool))
}

// PeerState says whether a rank is still there.
type PeerState byte

// The states of a rank. Only Silent is ever taken back.
const (
	Present PeerState = iota
	// Silent: its heartbeats have stopped, but its connections stand.
	Silent
	// Closed: it has closed the group, or left the epoch.
	Closed
	// Dead: its connection has broken. It may still be running beyond a partition.
	Dead
	// Lost: the epoch has never had it.
	Lost
)

// Peer is what the gossip says of one rank.
type Peer struct {
	State PeerState
	// Masked is set once some rank has published a mask of it.
	Masked bool
	// Poll is the latest that it has answered, or 0.
	Poll      uint64
	Readiness Readiness
}

func (p Peer) gone() bool { return p.State >= Closed }

// Status is a rank's answer to a poll.
type Status struct {
	diagnosis.RankStatus
	// Dead has the dead ranks that its wait needs masked, in a group that shrinks.
	Dead []int `json:",omitempty"`
}

// Finding is the result of a poll that breaks nothing.
type Finding struct {
	Poll uint64
	// Ranks hold the group up, if any do. Logged is set if the coordinator has warned of them.
	Ranks  []int
	Logged bool
}

// Trouble says that some rank will send nothing more.
type Trouble uint64

const (
	// troubleQuit says that a rank has given up a wait or lost its device.
	troubleQuit Trouble = 1 + iota
	// troubleAlarm says that a rank's wait has failed, and that it is opening a poll to learn
	// why.
	troubleAlarm
)

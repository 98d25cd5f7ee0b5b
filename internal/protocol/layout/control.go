package layout

import "sync/atomic"

// ControlBlock is the head of a rank's control words in host memory, through which
// its device, its host and its proxy talk to each other.
type ControlBlock struct {
	// Doorbells show a round's tag, by slot, once its send descriptors are written.
	Doorbells [Slots]uint32
	// Holds says, by slot, what the round's messages still wait for.
	Holds [Slots]Hold
	// Relaying shows a round, by slot, once the caller's own steps are on their way to its relay.
	// Relayed shows it once the relay has ended.
	Relaying, Relayed [Slots]uint32
	// Abort ends every wait.
	Abort uint32
	// Refusals counts the refusals that the device has reported, and Collected
	// those that the host has read. Refusal is written only while they are equal.
	Refusals, Collected uint32
	// Failed is set once Failure is written, which happens once.
	Failed uint32
	Gate   Gate
	Stall  Stall
	// Unready shows an input signal for which a combine has been waiting for long, and stays if it gives up.
	Unready Unready
	// Counted is cleared by the host, and set by a count that has succeeded, once
	// it has written Summary and the experts' counts.
	Counted uint32
	// ClockMs is the time for which the process has run, as its GPU sees it. It wraps.
	ClockMs uint32
	Summary Summary
	// Gone has a bit for each rank that will send nothing more.
	Gone             RankSet
	Refusal, Failure Report
	ActiveMask       ActiveMask
	// Bin stands in for the mailboxes to and from a lost rank.
	Bin [Slots]Mailbox
	// The rest is for a group that shrinks. Dead has the masked ranks that are known to have
	// died. Out has, once this rank is masked, those of its node that are masked or gone too,
	// and those of other nodes as soon as no write to them reads a slot.
	Dead, Out RankSet
	// Unshut is one more than a masked rank that may still be running, and that the transport could
	// shut out only by closing its ports. The group cannot go on.
	Unshut uint32
	// Routes has, by node, the route for a plan that is sent now.
	Routes [MaxRanks]Route
}

// Broken reports whether a wait has failed, or all waits are being ended.
func (c *ControlBlock) Broken() bool {
	return atomic.LoadUint32(&c.Failed)|atomic.LoadUint32(&c.Abort) != 0
}

// Hold says what the proxy waits for after the doorbell.
type Hold uint32

// The things that can hold a round's messages back.
const (
	HoldNone Hold = iota
	// HoldNode holds the whole messages until every rank of the node has returned its rows.
	HoldNode
	// HoldRelay holds their rows until the relay has summed them.
	HoldRelay
	// HoldDeferred is HoldRelay in a split call. The caller may be busy, so the proxy has the
	// device run the relay once all that it needs is there.
	HoldDeferred
)

// Scope says whom a wait waits for.
type Scope int32

// The scopes of a wait.
const (
	// ScopeAll waits for the headers of all ranks and links, and judges them.
	ScopeAll Scope = iota
	// ScopeNode waits until the ranks of this node have opened the round, before a relay sums.
	ScopeNode
	// ScopeSettled waits until all ranks of this node have given SignalSettled.
	ScopeSettled
	// ScopeHeaders waits until all ranks have opened the first wave, and finds how many waves are needed.
	ScopeHeaders
	// ScopeRelay is ScopeNode for a relay that needs weights, which come when the links are opened.
	ScopeRelay
)

// The values of Gate.Open.
const (
	GateShut = iota
	GateOpen
	GateExpired
)

// Gate lets the host wait in a kernel's stead, where processes take turns on
// one GPU and a spinning kernel would use up its turn.
type Gate struct {
	// Armed is set by the device after the last three, and cleared by the host.
	Armed uint32
	// Open is set by the host, and cleared by the wait that follows the gate.
	Open  uint32
	Round Round
	Scope Scope
	Kind  Kind
	// Awaited is set by the host before Open, to one more than a Stamp's.
	Awaited uint32
}

// StallNs is how long a wait lasts before it shows on the control block, and about how
// often it is brought up to date there.
const StallNs = 100_000_000

// Stall shows a wait that is taking long, while it lasts.
type Stall struct {
	// Waiting is set after the other fields, and cleared when the wait ends.
	Waiting uint32
	Round   Round
	Kind    Kind
	Scope   Scope
	// Missing has a bit for each rank that has not arrived.
	Missing RankSet
}

// Unready describes an input signal that has yet to show its value.
type Unready struct {
	// Number is one more than the signal's index, or 0 if there is none. It is stored last.
	Number       uint32
	Seen, Wanted uint32
	_            uint32
}

// Summary is what the host learns from a count.
type Summary struct {
	// Rows is the size of the output, with the padding between experts.
	Rows int64
	// Arrivals counts the tokens that this rank receives, and Relayed those
	// that it relays for its node.
	Arrivals, Relayed int32
	// MostTokens is the largest number of tokens on any rank.
	MostTokens int64
}

// WaitResult says how a wait ended.
type WaitResult int32

// The ways in which a wait ends.
const (
	WaitNone WaitResult = iota
	// WaitRefused: the header of Rank has a fault.
	WaitRefused
	// WaitMismatch: the header of Rank differs from that of Lowest.
	WaitMismatch
	WaitTimeout
	WaitAborted
	// WaitGone: Rank left before it had sent its header.
	WaitGone
)

// Report describes a round that failed.
type Report struct {
	Result WaitResult
	Round  Round
	Kind   Kind
	Scope  Scope
	// Serial is the call's.
	Serial uint64
	// Lowest is the lowest rank whose header was read.
	Rank, Lowest int32
	// Missing has a bit for each rank that had not arrived.
	Missing RankSet
	// First is the header of Lowest, and Header is the header of Rank.
	First  FixedHeader
	Header Header
}

package layout

// Kind says what a round is for.
type Kind int32

// The kinds of round. A count exchanges only the counts of a plan.
const (
	KindCount Kind = iota + 1
	KindDispatch
	KindCombine
)

// Flags are the options of a call on which all ranks must agree.
type Flags uint32

// The options of a plan, then those of a call.
const (
	// ByExpert gives a row per (token, choice), not per (token, rank).
	ByExpert Flags = 1 << iota
	// ByRoutingMap routes by a table of tokens by ranks, whose columns act as choices.
	ByRoutingMap
	// SumRanks returns one row per (token, rank), not per choice.
	SumRanks
	// SumNodes rounds each node's sum to the rows' type. Without SumRanks, only the
	// other nodes have sums of their own, for which their relays are sent the weights.
	SumNodes
	// ByLastChoice orders partial sums by their last choice, not by rank.
	ByLastChoice
	// Weighted sends the router's weights with a dispatch, and applies them in a combine.
	Weighted
	// Direct moves rows within a node straight to or from a shared buffer.
	Direct
	// Forward has relays pass returned rows on without summing them.
	Forward
	// SumsWeights returns a vector of top-k floats beside each row of a combine.
	SumsWeights
)

// NeedsAll has the options with which a call cannot do without a masked rank, whose
// part cannot be taken out of a sum that another has made.
const NeedsAll = SumRanks | SumsWeights

// If returns f if on is true, and otherwise no flag.
func (f Flags) If(on bool) Flags {
	if on {
		return f
	}
	return 0
}

// Signature describes a call. Ranks whose signatures differ are in different calls.
type Signature struct {
	Kind          Kind
	Flags         Flags
	TopK, Experts int32
	// Cap bounds the tokens of every rank, or is 0.
	Cap int32
	// Align rounds up the first row of each expert. ExpertStride, if not 0,
	// fixes it instead.
	Align, ExpertStride int32
	// RowBytes and ScaleWords measure a row as it travels.
	RowBytes, ScaleWords int32
	Cast                 Cast
	// Element and ScaleElement are the types of the caller's rows and scales.
	Element, ScaleElement Element
	// Extras counts the values per token that the caller carries by its own means, such as
	// among the scales or in the rows. It may have ExtrasWeighted.
	Extras uint8
	// Shared numbers the shared buffer of a direct call, and Placer the placement table
	// whose seats the ids name. Both come from Short.
	Shared, Placer uint16
	WaveTokens     int32
}

// ExtrasWeighted says that each of the Extras is an id with a weight.
const ExtrasWeighted = 1 << 7

// Short fits a number that counts from 1 into the signature. Only 0 gives 0.
func Short(number int64) uint16 {
	if number <= 0 {
		return 0
	}
	return uint16((number-1)%0xFFFF + 1)
}

// Has reports whether the call has the given option.
func (t *Signature) Has(f Flags) bool { return t.Flags&f != 0 }

// Relays reports whether the call is a combine in which relays sum, given that there are several nodes.
func (t *Signature) Relays() bool { return t.Kind == KindCombine && !t.Has(Forward) }

// RelaysWeigh reports whether the relays of such a call also apply the weights.
func (t *Signature) RelaysWeigh() bool { return t.Relays() && !t.Has(SumRanks) }

// FaultCode says why a rank refuses a call.
type FaultCode int32

// The reasons for a refusal, with the meaning of a Fault's numbers.
const (
	FaultNone FaultCode = iota
	// FaultReason is a refusal by the host, which the header spells out.
	FaultReason
	// FaultBadID: choice Where, counted over all tokens, has the id Value.
	FaultBadID
	// FaultCrowded: expert Where was chosen Value times, more than the cap.
	FaultCrowded
	// FaultOverflow: Value rows arrived where there was room for Where.
	FaultOverflow
	// FaultUndispatched: a combine's plan has seen no successful dispatch.
	FaultUndispatched
	// FaultStale: the plan was routed before the latest recovery.
	FaultStale
	// FaultCramped: a graph has too few relay channels for the relays that are left.
	FaultCramped
	// FaultChangedID: a combine gives choice Where the id Value, which is neither the plan's nor -1.
	FaultChangedID
	// FaultStray: the routing map sends token Where to a rank that has none of its experts.
	FaultStray
)

// Fault is a rank's reason to refuse a call.
type Fault struct {
	Code  FaultCode
	Where int32
	Value int64
}

// FixedHeader is what a rank tells all others in every round.
type FixedHeader struct {
	Signature Signature
	Fault     Fault
	// Plan names the plan, or is 0 for one that is exchanged for the first time.
	Plan uint64
	// RowsAt and ScalesAt are offsets in the sender's shared buffer.
	RowsAt, ScalesAt int64
	Tokens           int64
	// These two are for headers to another node in a group with standbys. Route says where
	// on that node the sender's packet goes. Absence, which the proxy adds, is the digest of
	// the ranks of the sender's node whose rows it has not waited for.
	Route   Route
	Absence uint32
	// The proxy adds these. Lead is 1 if the message counts as opened only with the piece after
	// the header. PieceBytes is the size of the pieces after that.
	Lead, PieceBytes uint32
}

// ReasonBytes is the room for the text of a refusal.
const ReasonBytes = 256

// Header is a FixedHeader and, if that has FaultReason, a text padded with zeros.
type Header struct {
	Fixed  FixedHeader
	Reason [ReasonBytes]uint8
}

// Mailbox is where one rank's header for one slot arrives.
type Mailbox struct {
	// Tag is stored last, with release order. Once it shows the round, the
	// header and everything else that the sender wrote for the round are there.
	Tag uint32
	// Settled shows the round once the sender has given SignalSettled.
	Settled uint32
	// Sleepers counts the host threads that wait to be woken on either word.
	Sleepers uint32
	// Intent, in a group that shrinks, has the tag of the latest round for which the
	// sender has begun to write to its node's slots, or Revoked.
	Intent uint32
	// Ready says how far a sender has got that has yet to store Tag. Within a node it is 0 except
	// during an early return, where it is a Progress. On a link that streams a dispatch, it counts
	// the KiB that have come in a row, from when the message is opened.
	Ready uint32
	// Opened, with several nodes, shows the round once the header is there. Within a node the
	// returned rows are then there too, and on a link the weights or the counts.
	Opened uint32
	Header Header
}

// ProgressShift separates the two parts of an early return's progress. Above it is the number of
// nodes that have all their rows, counted from the next after the sender's. Below it is the number of
// the next node's first tokens that have theirs.
const ProgressShift = 20

// ReadyAll is the Ready of a message that is complete.
const ReadyAll = 1<<30 - 1

// ReadyEnding is added to a mailbox's Ready once the sender has only its last chunk left.
const ReadyEnding = 1 << 30

// Run is a range of bytes to copy from this rank's wire slots to those of a
// link. Offsets count from the start of the first wire slot.
type Run struct {
	From, To, Bytes int64
}

// FirstPieceBytes is the size of the piece that opens a dispatch's message in a group that streams.
const FirstPieceBytes = 8 << 10

// MessageChunks is the most chunks in which a relay releases the rows of a message.
const MessageChunks = 16

// SendDescriptor is the message for one link in one round.
type SendDescriptor struct {
	Header Header
	// Lead has the weights for a relay, which are sent at once. Runs have the rows.
	Lead Run
	Runs [2]Run
	// ChunkBytes, if not 0, divides rows that wait for a relay. Each word of Released shows
	// the round once its chunk may be sent.
	ChunkBytes int64
	Released   [MessageChunks]uint32
}

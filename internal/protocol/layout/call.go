package layout

import "github.com/shunter-ep/shunter/internal/sys/mem"

// Packet heads the tokens that one source has for one node in one wave. The
// source's counts lie before it, and an entry per token follows.
type Packet struct {
	// First counts the tokens of earlier waves.
	First, Entries int32
	// Early counts the leading entries that are there when the source's header arrives. The
	// others are there once the source has settled.
	Early int32
}

// Range returns the entries that a part of a deliver moves.
func (p Packet) Range(part Part) (first, end int) {
	switch part {
	case PartEarly:
		return 0, int(p.Early)
	case PartRest:
		return int(p.Early), int(p.Entries)
	default:
		return 0, int(p.Entries)
	}
}

// Record leads the routing that travels with a token. Arrays with an element
// per choice follow it, in the order of the caller's ids.
type Record = Relayed

// Entry gives the offsets of a token's parts in a packet. The row is first.
type Entry struct {
	Stride                             int32
	ScalesAt, RecordAt                 int32
	PlacesAt, RowsAt, WeightsAt, IDsAt int32
	// Bytes is the stride without its padding.
	Bytes int32
}

// Geometry lays out the inside of a slot for one call.
type Geometry struct {
	// The wire part has a staging buffer for each message that comes in, from offset 0,
	// and one for each that goes out, from OutAt.
	StagingBytes, OutAt int64

	// PacketAt and EntriesAt are offsets in a staging buffer, or in the node's part.
	PacketAt, EntriesAt int32
	// Near describes the tokens that stay in the node, and Far the others.
	Near, Far Entry

	// A block collects the rows that one source gets back on one node. It is a
	// ring of BlockRows rows, which is as many as a wave can have. The source's
	// own block begins its slot. Those of the relay channels lie in a relay buffer, or with
	// Forward are the staging buffers that go out.
	BlockRows, ReturnStride, WeightsAt int32
	_                                  int32
	// LeadAt is where a staging buffer has a ring of BlockRows weights, if relays weigh. They travel
	// against the rows: from the buffers that receive rows to those that send them.
	LeadAt int64
	// Channels is the number that there is room for.
	Channels int32

	// If MapWords is not 0, a packet has an entry map of that many words for each rank, from
	// MapsAt on. A map has a bit for each entry, which is set if its token goes to that rank.
	MapWords int32 `simple:"0"`
	MapsAt   int64
}

// Scales locates the scale words of rows. Strides count words.
type Scales struct {
	Words                   mem.Ptr[uint32]
	RowStride, ColumnStride int64
	// ExpertStride is added once for each earlier local expert.
	ExpertStride int64
	// If Swizzled is set, the rows form tiles, and RowStride is the distance between those. Each
	// expert's first row starts a tile if ExpertRows, the stride between experts' rows, is not 0.
	Swizzled, ExpertRows int32
}

// TileRows is the number of rows in a tile of swizzled scales. In each column of a tile, the word
// of row r comes at 4 * (r mod 32) + r / 32. Blackwell's tensor cores read scales in that order.
const TileRows = 128

// InputSignals say which rows of a combine's input another kernel or thread has finished.
type InputSignals struct {
	// Words has ExpertWords for each local expert. Each stands for BlockRows of the
	// expert's rows, which are finished once it shows Value.
	Words                  mem.Ptr[uint32]
	Value                  uint32
	BlockRows, ExpertWords int32
	// SMs is the most that a kernel which waits for them may take, or 0.
	SMs int32
}

// Options are the choices that a rank makes for itself in a call.
type Options uint32

// The options of a rank.
const (
	// InPlace reads this rank's own rows from the input, not from its slot.
	InPlace Options = 1 << iota
	// KeepWeights leaves the weights of other ranks' choices as they are.
	KeepWeights
	// ZeroPadding clears the rows between aligned experts.
	ZeroPadding
	// OwnWeights returns only the summed weights of this rank's own choices.
	OwnWeights
	// Truncates drops the rows for which a dispatch's output has no room.
	Truncates
)

// If returns o if on is true, and otherwise no option.
func (o Options) If(on bool) Options {
	if on {
		return o
	}
	return 0
}

// CountOutputs are the optional outputs that follow from a dispatch's counts.
type CountOutputs struct {
	// Counts gets the rows of each local expert, and Running adds them up.
	Counts, Running mem.Ptr[int32]
	// Extents gets each of those counts, rounded up to the alignment.
	Extents mem.Ptr[int64]
	// ExpertEnds gets the row after each local expert's last. By rank, where
	// experts have no rows of their own, that includes the alignment.
	ExpertEnds mem.Ptr[int32]
	// SourceEnds gets the arrivals up to and including each source, SourceStride
	// words apart.
	SourceEnds   mem.Ptr[int32]
	SourceStride int64
	// Spans gets, by local expert and then by source, the first row within the
	// expert in the high half and the number of rows in the low half.
	Spans mem.Ptr[int64]
	// Overflow gets 1 if rows were dropped or the call has failed, and otherwise 0.
	Overflow mem.Ptr[int32]
}

// Biases is the most rows that a sum can start from.
const Biases = 2

// Call holds all that the steps of one call need. A null address stands for an
// input or output that the caller left out.
type Call struct {
	// Header is completed by the device, with the plan's name and fault.
	Header   Header
	Geometry Geometry
	Plan     Plan
	// Serial counts this rank's calls from 1, so that a report can say which has failed.
	Serial    uint64
	Options   Options
	CallState int32
	Waves     int32 `simple:"1"`
	// Hidden is the number of values in a row that is cast or summed.
	Hidden int32

	// A route reads IDs, RoutingMap or both, and optional GivenCounts for the experts. A combine
	// may have IDs too, and leaves out the choices that are -1 there.
	IDs         mem.Ptr[int64]
	RoutingMap  mem.Ptr[uint8]
	GivenCounts mem.Ptr[int32]

	In, Out             mem.Addr
	InScales, OutScales Scales
	// Weights has a value per (token, choice) at the source. RowWeights has one
	// per row by expert, or one per (row, choice) by rank: a dispatch writes it
	// and a combine reads it.
	Weights, RowWeights mem.Ptr[float32]
	OutIDs              mem.Ptr[int64]
	// Origins gets each row's token index at its source.
	Origins      mem.Ptr[int32]
	CountOutputs CountOutputs
	Biases       [Biases]mem.Addr
	// WeightsIn is shaped as RowWeights, and WeightsOut as Weights.
	WeightsIn, WeightsOut mem.Ptr[float32]
	// Waited gets, added by rank, the nanoseconds for which its header was awaited.
	Waited mem.Ptr[int64]
	// SharedBases has the address of the shared buffer of each rank of the node.
	SharedBases mem.Ptr[mem.Addr]
	// Addends, if not 0, has a sum write each of its outermost terms to a row of its own:
	// that many times the tokens' rows, with zeros where a token has fewer.
	Addends int32 `simple:"0"`
	// Format is that of the call's cast. GlobalScale is for one with scales of E4M3.
	Format       Format
	GlobalScale  mem.Ptr[float32]
	InputSignals InputSignals
}

// Signature returns the part of the call that all ranks share.
func (c *Call) Signature() *Signature { return &c.Header.Fixed.Signature }

// WeightBytes returns the size of the summed weights beside a returned row.
func (c *Call) WeightBytes() int32 {
	if c.Signature().Has(SumsWeights) {
		return 4 * c.Signature().TopK
	}
	return 0
}

// WaveRange returns the tokens of a wave that a rank with the plan's number of
// tokens has, from first up to but not including end.
func (c *Call) WaveRange(wave int32) (first, end int) {
	size, tokens := int(c.Signature().WaveTokens), int(c.Plan.Tokens)
	return min(int(wave)*size, tokens), min(int(wave+1)*size, tokens)
}

// Op is what a step does before it signals.
type Op int32

// The operations of a step.
const (
	// OpNone only signals.
	OpNone Op = iota
	// OpRoute makes a plan's send table from ids or a routing map.
	OpRoute
	// OpPack fans tokens out into this rank's packets.
	OpPack
	// OpDeliver fans tokens out from the node's packets into the output.
	OpDeliver
	// OpReturn moves the experts' rows to the blocks of sources and relays.
	OpReturn
	// OpRelay sums the blocks of this rank's relay channels.
	OpRelay
	// OpSum sums what came back into the output.
	OpSum
	// OpWait is the only step that depends on another rank.
	OpWait
	// OpClaim precedes a return in a group that shrinks, and keeps a masked rank
	// from writing. It leaves no stamp.
	OpClaim
)

// Signals say whom a step tells that it is complete.
type Signals uint32

// The signals of a step, in the order in which they are given.
const (
	// SignalNode takes the next round and posts the header within the node.
	SignalNode Signals = 1 << iota
	// SignalLinks hands the round's send descriptors to the proxy.
	SignalLinks
	// SignalSettled tells the node that this rank has written all that the round needs of it,
	// and is done with shared buffers.
	SignalSettled
	// SignalOpened, beside SignalNode, leaves out the tag. SignalRelayed adds it, and lets the
	// proxy send the rows.
	SignalOpened
	SignalRelayed
	// SignalDeferred, beside SignalOpened, allows the relay to run outside the caller's steps.
	SignalDeferred
)

// Part says which of a wave's tokens a step is for. A wave is moved in two parts so that a
// local pass over one can run while the other is on the link.
type Part int32

// The parts of a wave.
const (
	PartWhole Part = iota
	// PartEarly is the first tokens. The rank that packs them chooses how many they are. An early
	// return moves all tokens, and says how far it has got, and an early sum takes those that
	// all ranks have returned.
	PartEarly
	// PartRest is the tokens that the early part has left.
	PartRest
)

// Step is one entry of the fixed list that a call turns into.
type Step struct {
	Op      Op
	Signals Signals
	Scope   Scope `one_node:"0"`
	Wave    int32 `simple:"0"`
	Part    Part  `simple:"0"`
	// The step is left out if the call turns out to need fewer waves than MinWaves, or more than
	// MaxWaves. Either may be 0 for no bound.
	MinWaves, MaxWaves int32 `one_node:"0"`
	// Last marks the call's last wait, which poisons the outputs after a failure.
	Last int32
}

// Runs reports whether a step is part of a call that needs that many waves.
func (s Step) Runs(waves int32) bool {
	return (s.MinWaves == 0 || waves >= s.MinWaves) && (s.MaxWaves == 0 || waves <= s.MaxWaves)
}

// NoWeight stands for the weight of a choice that is left out. A weight that is NaN travels as NaN32.
const NoWeight uint32 = 0xFFFFFFFF

// DispatchLayout is the one argument of the kernel that counts where ids lead, without
// making a plan. Ids that are out of range lead nowhere.
type DispatchLayout struct {
	Tokens, TopK, Experts, Ranks int32
	// GroupRanks is the number of consecutive ranks in a group.
	GroupRanks int64
	IDs        mem.Ptr[int64]
	// RoutingMap gets a byte per token and rank: 1 if the token goes there.
	RoutingMap mem.Ptr[uint8]
	// RankCounts and GroupCounts, which may be null, count tokens. ExpertCounts
	// counts choices.
	RankCounts, GroupCounts, ExpertCounts mem.Ptr[int32]
}

// Groups returns the number of groups of ranks.
func (s *DispatchLayout) Groups() int { return int((int64(s.Ranks) + s.GroupRanks - 1) / s.GroupRanks) }

package layout

import "github.com/shunter-ep/shunter/internal/sys/mem"

// NoExpert marks a choice that goes nowhere.
const NoExpert = 0xFFFF

// The fields of a choice's Place.
const (
	// PlaceOrdinal masks the number of earlier tokens that go to the same rank.
	PlaceOrdinal = MaxTokens - 1
	// The bits from PlaceReturnShift, under PlaceReturnMask, give the index of
	// the choice's row among the rows that its token's node collects.
	PlaceReturnShift = 20
	PlaceReturnMask  = MaxRanks - 1
	// PlaceFirst marks the token's first choice on its rank.
	PlaceFirst = 1 << 31
)

// The marks of a choice. First and last refer to the order of the sum.
const (
	MarkLastOfRank = 1 << iota
	MarkFirstOfNode
	// MarkLastRank is on every choice of the last rank of a node.
	MarkLastRank
	// MarkNeighbour is on every choice of a node where the token goes to a
	// rank other than its source.
	MarkNeighbour
)

// Choice is one of a token's experts, with its row at every hop. A token's
// choices are stored in the order of the sum, and those that go nowhere last.
type Choice struct {
	Place uint32
	// Row counts this rank's earlier choices of the same expert.
	Row uint32
	// Packed counts the earlier tokens that go to the same node, and ReturnAt
	// the rows that they get back there.
	Packed, ReturnAt uint32
	// Expert is the rank instead if the plan is made from a routing map.
	Expert     uint16
	Rank, Node uint16
	// Column is the choice's column in the caller's ids.
	Column uint16
	// Returns counts the rows that the token gets back on the node.
	Returns uint16
	Marks   uint16
	// ID is the id that the caller gave, even if its rank is lost, or NoExpert for -1.
	ID uint16
	_  uint16
}

// Named is set in the name of a plan, whose low half is its first round.
const Named uint64 = 1 << 32

// Truncated is a value of Head.Dispatched.
const Truncated = 2

// Head is the state of a plan.
type Head struct {
	// Name is 0 until the plan is first exchanged. It is then the same on all
	// ranks, and differs from plan to plan.
	Name  uint64
	Fault Fault
	// Dispatched is 0 until a dispatch has filled the arrivals. It is then Truncated if that
	// dispatch dropped rows, and otherwise 1.
	Dispatched int32
	// ActiveMask is the number of the active mask under which it was routed.
	ActiveMask uint32
}

// The columns of an arrival. One per choice follows, unless the plan is made
// from a routing map: its row in the output, or -1 if it is another rank's or was dropped.
const (
	// ArrivalToken is the source's rank times Plan.Pitch, plus the token's index.
	ArrivalToken = iota
	// ArrivalReturn is the position of this rank's first row among those that
	// the source gets back on this node.
	ArrivalReturn
	ArrivalRows
)

// Relayed is a token that passed through this rank on its way into the node.
type Relayed struct {
	Token, ReturnAt, Returns int32
}

// Plan points to the tables of a plan, which lie in the caller's memory.
//
// A bucket is something that tokens are counted for: each expert, then each
// rank, then each node for its tokens, then each node for its returned rows.
type Plan struct {
	Tokens int32
	// Pitch is at least the number of tokens on any rank.
	Pitch int32
	// FirstExpert and LocalExperts give this rank's experts.
	FirstExpert, LocalExperts int32
	Buckets                   int32
	// ArrivalWords is the number of columns of an arrival.
	ArrivalWords int32
	// MaxRows is the room in the output, and MostArrivals that in Arrivals.
	MaxRows, MostArrivals int64

	// Routing writes these, from this rank's tokens alone.
	Head    mem.Ptr[Head]
	Choices mem.Ptr[Choice] // by token
	Counts  mem.Ptr[int32]  // by bucket
	Packed  mem.Ptr[int32]  // by node, with room for all tokens: those that go there
	Scratch mem.Ptr[int32]  // for each block that routes, Buckets+1 words

	// The wait computes these offsets from the counts of all ranks.
	Bases        mem.Ptr[int32] // by source, and one more: the arrivals before it
	ChannelBases mem.Ptr[int32] // by relay channel, and one more: the relayed tokens before it
	ExpertBases  mem.Ptr[int32] // by source, then local expert: the expert's rows before it
	Starts       mem.Ptr[int32] // by local expert: its first row
	Totals       mem.Ptr[int32] // by expert: its rows
	// Mine has, by expert and then by rank, the row of the owner's output at
	// which this rank's tokens begin.
	Mine mem.Ptr[int32]

	// Routes is null unless the group has standbys. It has the route of each rank of another
	// node into this one, by rank, and then this rank's into each node.
	Routes mem.Ptr[Route]

	// A dispatch writes these, ordered by source and then by token.
	Arrivals mem.Ptr[int32]
	Relayed  mem.Ptr[Relayed]
}

// RouteBlocks is the largest number of blocks that route one plan together.
const RouteBlocks = 32

// RankBucket returns the bucket that counts the tokens for a rank.
func (t *Signature) RankBucket(rank int) int { return int(t.Experts) + rank }

// NodeBucket returns the bucket that counts the tokens for a node.
func (t *Signature) NodeBucket(g *Group, node int) int { return t.RankBucket(int(g.Ranks)) + node }

// ReturnBucket returns the bucket that counts the rows that a node collects.
func (t *Signature) ReturnBucket(g *Group, node int) int { return t.NodeBucket(g, int(g.Nodes)) + node }

// ReturnIndex returns the index of a choice's row among those that its token
// gets back on the choice's node.
func ReturnIndex(place uint32) uint32 { return place >> PlaceReturnShift & PlaceReturnMask }

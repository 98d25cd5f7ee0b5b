package layout

import "github.com/shunter-ep/shunter/internal/sys/mem"

// The warps in a block of each kind of kernel. The plain kernels move rows
// through registers; the others use Hopper's bulk copies.
const (
	RouteWarps = 32
	WaitWarps  = 10
	// OffsetWarps is for a small wait that counts the rows of all its node's experts.
	OffsetWarps = 18
	PlainWarps  = 28
	CopyWarps   = 28
	// A warp that sums is bound by latency, so a block has as many as its registers allow.
	SumWarps       = 20
	NestedSumWarps = 16
)

// The bytes of a row that one warp holds at a time.
const (
	PlainPieceBytes = 2048
	BulkPieceBytes  = 7168
	// A warp that sums with bulk copies has a ring of chunks.
	SumChunkBytes      = 2048
	SumRingBytes       = 4 * SumChunkBytes
	NestedSumRingBytes = 6 * SumChunkBytes
)

// CastPieceValues is the number of values that one warp casts at a time.
const CastPieceValues = 512

// ChosenBytes is the shared memory in which a warp keeps each choice of a token
// that it routes, if there are more than it has lanes.
const ChosenBytes = 12

// Tiling is how a kernel cuts rows into pieces of work. It changes no result.
type Tiling struct {
	PieceBytes, Pieces int32
	// Width is the widest access, in bytes, that every row is aligned for.
	Width int32 `simple:"16"`
	// Forks is the number of warps that share the choices of a returned token.
	Forks int32
	// RouteWarps is the number of warps in a block of a route that take tokens,
	// and RouteTokens is how many each takes.
	RouteWarps, RouteTokens int32
	// Routers is the number of leading blocks of a pack that make the plan while
	// the others move rows, or 0.
	Routers int32
	// EarlyTokens is the number of a wave's tokens in the early part of a pack, and
	// Chunks the number of chunks of an early return.
	EarlyTokens, Chunks int32 `simple:"0"`
	// EarlierWaves is 1 if the wave before the step's may have tokens that are yet to be summed.
	EarlierWaves int32
	// A warp of a deliver takes 1 << EntryShift entries of a packet at a time.
	EntryShift int32 `simple:"0"`
	// Small is set if the step is so small that latency counts for more than throughput.
	// The kernel then fetches its inputs into the cache while its predecessor ends.
	Small int32 `simple:"1"`
	// Leads lets the next kernel start as soon as this one has. Beside has this one run
	// without waiting for the end of the one before it.
	Leads, Beside int32
	// Opens has a step that sends note its round before it lets the next kernel start.
	Opens int32
	// Preloads is set for a step that starts while the wait before it still waits. Each warp
	// then does as much of its first item as needs no result of the wait.
	Preloads int32
	// Finishes has an early sum go on when the returns end.
	Finishes int32
	// Streams is set for a wait and the step after it, if that moves rows as soon as the wait has
	// seen them arrive.
	Streams int32 `one_node:"0"`
	// Hurries lets the next kernel start at once if this one is left out.
	Hurries int32
	_       int32
}

// Params is the one argument of the kernel of every step.
type Params struct {
	Group  Group
	Step   Step
	Tiling Tiling
	Call   Call
}

// DeferredRelay is the one argument of the kernel that runs a relay for the proxy.
type DeferredRelay struct {
	State mem.Ptr[State]
	Round Round
	_     uint32
}

// NotSimple has the options that no simple step has.
const NotSimple = ByRoutingMap | Direct | Forward | SumsWeights

// OneNode reports whether the step is a usual one of a group of one node. A good part of the time
// between two transfers goes to fetching instructions. So such a step's kernel has a build in which
// each field with the tag one_node is that constant, and which lacks the code for all other cases.
func (p *Params) OneNode() bool {
	g, s := &p.Group, &p.Step
	return g.Nodes == 1 && g.Shrinks|g.Gated|g.Streams|g.Mirrored|p.Tiling.Streams == 0 && s.Scope == ScopeAll && s.MinWaves|s.MaxWaves == 0
}

// Simple reports whether such a step is also one of a usual decode. In the build for
// those, the fields with the tag simple are constants too.
func (p *Params) Simple() bool {
	s, t, c := &p.Step, &p.Tiling, &p.Call
	return p.OneNode() && t.Small == 1 && t.Width == 16 && t.EarlyTokens|t.Chunks|t.EntryShift == 0 && s.Wave == 0 && s.Part == PartWhole &&
		c.Waves == 1 && c.Addends|c.Geometry.MapWords == 0 && !c.Signature().Has(NotSimple)
}

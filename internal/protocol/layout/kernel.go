package layout

// The warps in a block of each kind of kernel. The plain kernels move rows
// through registers; the others use Hopper's bulk copies.
const (
	RouteWarps = 32
	WaitWarps  = 10
	// OffsetWarps is for a brief wait that counts the rows of all its node's experts.
	OffsetWarps = 18
	PlainWarps  = 28
	CopyWarps   = 28
	SumWarps    = 14
)

// The bytes of a row that one warp holds at a time.
const (
	PlainPieceBytes = 2048
	BulkPieceBytes  = 7168
	// CastPieceBytes counts FP8 values.
	CastPieceBytes = 512
	// A warp that sums with bulk copies has a ring of SumStages chunks.
	SumChunkBytes = 2048
	SumStages     = 7
)

// ChosenBytes is the shared memory in which a warp keeps each choice of a token
// that it routes, if there are more than it has lanes.
const ChosenBytes = 12

// Tiling is how a kernel cuts rows into pieces of work. It changes no result.
type Tiling struct {
	PieceBytes, Pieces int32
	// Width is the widest access, in bytes, that every row is aligned for.
	Width int32
	// Forks is the number of warps that share the choices of a returned token.
	Forks int32
	// RouteWarps is the number of warps in a block of a route that take tokens,
	// and RouteTokens is how many each takes.
	RouteWarps, RouteTokens int32
	// Routers is the number of leading blocks of a pack that make the plan while
	// the others move rows, or 0.
	Routers int32
	_       int32
	// Small is set if the step is so small that latency counts for more than
	// throughput. The kernel then fetches its inputs into the cache while its
	// predecessor ends, and lets its successor get ready as early.
	Small int32
}

// Params is the one argument of the kernel of every step.
type Params struct {
	Group  Group
	Step   Step
	Tiling Tiling
	Call   Call
}

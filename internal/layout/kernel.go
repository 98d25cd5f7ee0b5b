package layout

// The warps in a block of each kind of kernel. The plain kernels move rows
// through registers; the others use Hopper's bulk copies.
const (
	RouteWarps = 32
	WaitWarps  = 16
	PlainWarps = 28
	CopyWarps  = 28
	SumWarps   = 14
)

// The bytes of a row that one warp holds at a time.
const (
	PlainPieceBytes = 3584
	BulkPieceBytes  = 7168
	// CastPieceBytes counts FP8 values.
	CastPieceBytes = 1024
	// A warp that sums with bulk copies has a ring of SumStages chunks.
	SumChunkBytes = 2048
	SumStages     = 7
)

// Grain is how a kernel cuts rows into pieces of work. It changes no result.
type Grain struct {
	PieceBytes, Pieces int32
	// Width is the widest access, in bytes, that every row is aligned for.
	Width int32
	// Forks is the number of warps that share the choices of a returned token.
	Forks int32
	// RouteWarps is the number of warps in a block that route. For a pack, it
	// is 0 unless the first block is to route while the others move rows.
	RouteWarps int32
}

// Params is the one argument of the kernel of every step.
type Params struct {
	Group Group
	Step  Step
	Grain Grain
	Call  Call
}

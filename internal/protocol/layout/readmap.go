package layout

import "github.com/shunter-ep/shunter/internal/sys/mem"

// MapWarps is the number of warps in a block of the kernels that read or write a map. Each takes a token.
const MapWarps = 8

// WideID plus its number of experts is the first id of a token that has more than top-k.
// A plan refuses it as it does any id out of range, so all ranks learn of it.
const WideID int64 = 1 << 62

// MapReading is the one argument of the kernels that convert between tables of tokens by experts
// and those of tokens by choices. Read from a map, a token's ids ascend, and are filled up with -1.
type MapReading struct {
	Tokens, Experts, TopK int32
	// GivenSize is 0, or the size of the signed ids that Given has in place of a map: 2, 4 or 8.
	GivenSize int32
	// Map has a byte per token and expert, which is not 0 if the token goes there.
	Map   mem.Ptr[uint8]
	Given mem.Addr
	IDs   mem.Ptr[int64]
	// MapWeights, which may be null, is shaped as Map. Weights has the weight of each id, or 0 for one that names no expert.
	MapWeights, Weights mem.Ptr[float32]
}

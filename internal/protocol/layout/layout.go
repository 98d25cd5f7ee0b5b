// Package layout defines, once, every structure that Go and the kernels share.
// The kernels' header is generated from it with an assertion for each offset.
//
// The package holds data and address arithmetic only. The meaning of a step is
// in package round, and the devices carry steps out.
package layout

//go:generate go run ./gen ../../device/cuda/kernels/layout.cuh

// The limits of a call. The packed fields of a Choice depend on them.
const (
	MaxRanks    = 1 << 10
	MaxExperts  = 1 << 14
	MaxTopK     = 1 << 10
	MaxTokens   = 1 << 20
	MaxRowBytes = 1 << 20
	// MaxRows keeps every row number, and one more, within 32 bits.
	MaxRows = 1<<31 - 2
)

// Slots is the number of slots that rounds use in turn. With two rounds in
// flight, fewer than four would let a fast rank overwrite a slow reader.
const Slots = 4

// NaN and NaN32 are the one NaN that a sum gives, in BF16 or FP16 and in FP32. They
// also fill the results of a failed combine.
const (
	NaN   = 0x7FFF
	NaN32 = 0x7FFFFFFF
)

// Round numbers a send, wait and finish. All ranks count alike, and wrap.
type Round uint32

// Slot returns the slot that the round uses.
func (r Round) Slot() int { return int(r % Slots) }

// Tag returns the word that announces the round in its slot. The slot implies
// the low bits, so they are set, and fresh memory never looks like an arrival.
func (r Round) Tag() uint32 { return uint32(r) | (Slots - 1) }

// FirstOf returns the first of n items that belongs to the given rank, when
// the items are dealt out in order to that many ranks.
func FirstOf(rank, ranks, n int) int { return rank * n / ranks }

// OwnerOf returns the rank that FirstOf gives an item to.
func OwnerOf(item, ranks, n int) int { return ((item+1)*ranks - 1) / n }

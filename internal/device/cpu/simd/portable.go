package simd

import (
	"math"

	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// copyPortable works in pieces that stay in the first-level cache, so that only
// the first destination reads the source from memory.
func copyPortable(dsts []mem.Addr, src mem.Addr, bytes int64) {
	const pieceBytes = 16 << 10
	for at := int64(0); at < bytes; at += pieceBytes {
		for _, dst := range dsts {
			move(dst, src, at, min(at+pieceBytes, bytes))
		}
	}
}

// move copies the bytes at offsets from up to, but not including, to.
func move(dst, src mem.Addr, from, to int64) {
	copy(mem.Slice[byte](dst.Add(from), int(to-from)), mem.Slice[byte](src.Add(from), int(to-from)))
}

const (
	bf16Abs = 0x7FFF
	bf16Inf = 0x7F80
	bf16NaN = 0x7FFF
)

func fromBF16(x uint16) float32 { return math.Float32frombits(uint32(x) << 16) }

func toBF16(v float32) uint16 {
	if v != v {
		return bf16NaN
	}
	bits := math.Float32bits(v)
	return uint16((bits + 0x7FFF + bits>>16&1) >> 16)
}

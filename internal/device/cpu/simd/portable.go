package simd

import (
	"encoding/binary"
	"math"

	"github.com/shunter-ep/shunter/internal/mem"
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

func sumPortable(dst mem.Addr, terms []Term, n int) {
	const piece = 256
	var stack [maxDepth + 1][piece]float32
	for at := 0; at < n; at += piece {
		width, depth := min(piece, n-at), 0
		clear(stack[0][:width])
		for _, t := range terms {
			for range t.Open {
				depth++
				clear(stack[depth][:width])
			}
			accumulate(stack[depth][:width], mem.Slice[uint16](t.Row.Add(2*int64(at)), width), t.Weight)
			for range t.Close {
				depth--
				outer := stack[depth][:width]
				for i, v := range stack[depth+1][:width] {
					outer[i] += fromBF16(toBF16(v))
				}
			}
		}
		out := mem.Slice[uint16](dst.Add(2*int64(at)), width)
		for i, v := range stack[depth][:width] {
			out[i] = toBF16(v)
		}
	}
}

// accumulate adds weight*row to acc with one rounding.
//
// Go has no FP32 fused multiply-add. The product is exact in FP64, so it does
// not matter whether the compiler fuses it with a sum. Rounding the sum to FP64
// and then to FP32 is wrong only if the first rounding was inexact, which is
// rare and takes the slow path.
func accumulate(acc []float32, row []uint16, weight float32) {
	row = row[:len(acc)]
	if weight == 1 {
		for i, x := range row {
			acc[i] += fromBF16(x)
		}
		return
	}
	w := float64(weight)
	for i, x := range row {
		p, a := w*float64(fromBF16(x)), float64(acc[i])
		s := p + a
		if s-p != a || s-a != p {
			s = roundToOdd(s, p, a)
		}
		acc[i] = float32(s)
	}
}

// roundToOdd takes s, which is a+b rounded to nearest, and returns whichever
// neighbour of the exact sum has an odd mantissa. That value is never a tie in
// FP32, and lies on the same side of every tie as the exact sum.
func roundToOdd(s, a, b float64) float64 {
	bPart := s - a
	lost := (a - (s - bPart)) + (b - bPart)
	if lost == 0 || math.IsNaN(lost) {
		return s
	}
	bits := math.Float64bits(s)
	if (lost < 0) != (s < 0) {
		bits--
	}
	return math.Float64frombits(bits | 1)
}

const (
	bf16Abs = 0x7FFF
	bf16Inf = 0x7F80
	bf16NaN = 0x7FFF
	fp8NaN  = 0x7F
	fp8Max  = 448
)

func fromBF16(x uint16) float32 { return math.Float32frombits(uint32(x) << 16) }

func toBF16(v float32) uint16 {
	if v != v {
		return bf16NaN
	}
	bits := math.Float32bits(v)
	return uint16((bits + 0x7FFF + bits>>16&1) >> 16)
}

func castPortable(dst, scales, src mem.Addr, n int, pow2 bool) {
	for at := 0; at < n; at += castBlock {
		in := mem.Slice[uint16](src.Add(2*int64(at)), min(castBlock, n-at))
		var top uint16
		for _, x := range in {
			if x &= bf16Abs; x <= bf16Inf {
				top = max(top, x)
			}
		}
		scale, factor := blockScale(max(1e-4, fromBF16(top)), pow2)
		binary.NativeEndian.PutUint32(mem.Slice[byte](scales.Add(int64(at/castBlock)*4), 4), math.Float32bits(scale))
		out := mem.Slice[byte](dst.Add(int64(at)), len(in))
		for i, x := range in {
			// The conversion keeps the compiler from fusing the product with a sum.
			out[i] = toFP8(float32(fromBF16(x) * factor))
		}
	}
}

// blockScale returns the scale of a block whose largest magnitude is a, and the
// factor that its values are multiplied by.
func blockScale(a float32, pow2 bool) (scale, factor float32) {
	scale = a * float32(1.0/fp8Max)
	if !pow2 {
		return scale, fp8Max / a
	}
	const mantissa = 1<<23 - 1
	scale = math.Float32frombits((math.Float32bits(scale) + mantissa) &^ mantissa)
	return scale, 1 / scale
}

// toFP8 rounds q to e4m3fn. A block's factor keeps |q| within a rounding error
// of 448, so nothing needs clamping.
//
// Let 2^e be |q| rounded down to a power of two, but at least FP8's smallest
// normal number, 2^-6. FP8's spacing at q is FP32's spacing at 2^(e+20), so
// adding that power makes the hardware round, and leaves the count of steps in
// the low bits of the sum.
func toFP8(q float32) byte {
	if q != q {
		return fp8NaN
	}
	bits := math.Float32bits(q)
	power := max(bits&0x7F800000, (127-6)<<23) + 20<<23
	sum := math.Float32bits(math.Float32frombits(bits&0x7FFFFFFF) + math.Float32frombits(power))
	return byte(sum+sum>>20-(127-6+20)<<3) | byte(bits>>24)&0x80
}

package simd

import (
	"math"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// sumPiece is the number of values that the portable sum works on at a time.
const sumPiece = 256

func sumPortable(dst mem.Addr, e layout.Element, terms []Term, n int) {
	var stack [maxDepth + 1][sumPiece]float32
	var widened [sumPiece]float32
	for at := 0; at < n; at += sumPiece {
		width, depth, offset := min(sumPiece, n-at), 0, int64(at)*e.Bytes()
		clear(stack[0][:width])
		for _, t := range terms {
			for range t.Open {
				depth++
				clear(stack[depth][:width])
			}
			switch acc, row := stack[depth][:width], t.Row.Add(offset); e {
			case layout.ElementBF16:
				accumulateBF16(acc, mem.Slice[uint16](row, width), t.Weight)
			case layout.ElementFP16:
				for i, x := range mem.Slice[uint16](row, width) {
					widened[i] = fromFP16(x)
				}
				accumulate(acc, widened[:], t.Weight)
			default:
				accumulate(acc, mem.Slice[float32](row, width), t.Weight)
			}
			for range t.Close {
				depth--
				addRounded(stack[depth][:width], stack[depth+1][:width], e)
			}
		}
		narrow(dst.Add(offset), stack[depth][:width], e)
	}
}

// addRounded adds the values of inner, rounded to type e, to outer.
func addRounded(outer, inner []float32, e layout.Element) {
	switch e {
	case layout.ElementBF16:
		for i, v := range inner {
			outer[i] += fromBF16(toBF16(v))
		}
	case layout.ElementFP16:
		for i, v := range inner {
			outer[i] += fromFP16(toFP16(v))
		}
	default:
		accumulate(outer, inner, 1)
	}
}

// narrow writes sums to dst as values of type e.
func narrow(dst mem.Addr, sums []float32, e layout.Element) {
	switch halves := mem.Slice[uint16](dst, len(sums)); e {
	case layout.ElementBF16:
		for i, v := range sums {
			halves[i] = toBF16(v)
		}
	case layout.ElementFP16:
		for i, v := range sums {
			halves[i] = toFP16(v)
		}
	default:
		words := mem.Slice[uint32](dst, len(sums))
		for i, v := range sums {
			if words[i] = math.Float32bits(v); v != v {
				words[i] = layout.NaN32
			}
		}
	}
}

// accumulate adds weight*row to acc with one rounding.
//
// Go has no FP32 fused multiply-add. The product is exact in FP64, so it does
// not matter whether the compiler fuses it with a sum. Rounding the sum to FP64
// and then to FP32 is wrong only if the first rounding was inexact, which is
// rare and takes the slow path.
func accumulate(acc, row []float32, weight float32) {
	row = row[:len(acc)]
	if weight == 1 {
		for i, x := range row {
			acc[i] += x
		}
		return
	}
	w := float64(weight)
	for i, x := range row {
		p, a := w*float64(x), float64(acc[i])
		s := p + a
		if s-p != a || s-a != p {
			s = roundToOdd(s, p, a)
		}
		acc[i] = float32(s)
	}
}

// accumulateBF16 is accumulate with the conversion inside its loops, which saves a pass.
func accumulateBF16(acc []float32, row []uint16, weight float32) {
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

// fp16Bias is the difference of the exponents' biases, at FP32's exponent.
const fp16Bias = (127 - 15) << 23

func fromFP16(x uint16) float32 {
	bits := uint32(x&0x7FFF)<<13 + fp16Bias
	switch x & 0x7C00 {
	case 0x7C00:
		bits += fp16Bias
	case 0:
		bits = math.Float32bits(float32(x&0x3FF) * 0x1p-24)
	}
	return math.Float32frombits(bits | uint32(x&0x8000)<<16)
}

// toFP16 rounds to nearest even. Below 2^-14, FP16's spacing is that of FP32 at 0.5,
// so adding that makes the hardware round.
func toFP16(v float32) uint16 {
	bits := math.Float32bits(v)
	sign, abs := uint16(bits>>16)&0x8000, bits&0x7FFFFFFF
	switch {
	case v != v:
		return layout.NaN
	case abs < (127-14)<<23:
		return sign | uint16(math.Float32bits(math.Float32frombits(abs)+0.5))
	}
	return sign | uint16(min((abs-fp16Bias+0xFFF+abs>>13&1)>>13, 0x7C00))
}

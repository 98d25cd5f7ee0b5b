package simd

import (
	"math"
	"math/big"
	"sort"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// The model shares no code with the routines. It holds FP32 values in float64s,
// computes exactly with math/big and rounds once.

// exactBits is enough for any sum of a product of FP32 values and an FP32 value.
const exactBits = 700

func finite(vs ...float64) bool {
	for _, v := range vs {
		if math.IsNaN(v) || math.IsInf(v, 0) {
			return false
		}
	}
	return true
}

func toFloat32(x *big.Float) float64 {
	v, _ := x.Float32()
	return float64(v)
}

func exact() *big.Float { return new(big.Float).SetPrec(exactBits) }

func modelFMA(w, x, acc float64) float64 {
	if !finite(w, x, acc) {
		return w*x + acc
	}
	product := exact().Mul(big.NewFloat(w), big.NewFloat(x))
	return toFloat32(exact().Add(product, big.NewFloat(acc)))
}

func modelMul(a, b float64) float64 { return modelFMA(a, b, math.Copysign(0, -1)) }

func modelDiv(a, b float64) float64 {
	return toFloat32(exact().Quo(big.NewFloat(a), big.NewFloat(b)))
}

// nearest returns the code, up to last, whose value is nearest to v >= 0. A tie
// goes to the even code.
func nearest(v float64, last int, value func(code int) float64) int {
	return sort.Search(last, func(code int) bool {
		middle := (value(code) + value(code+1)) / 2
		return v < middle || v == middle && code%2 == 0
	})
}

// magnitude decodes an unsigned floating-point code, with no special values.
func magnitude(code, mantissaBits, bias int) float64 {
	exponent, mantissa := code>>mantissaBits, code%(1<<mantissaBits)
	if exponent > 0 {
		mantissa += 1 << mantissaBits
	}
	return math.Ldexp(float64(mantissa), max(exponent, 1)-bias-mantissaBits)
}

func decodeBF16(x uint16) float64 { return float64(math.Float32frombits(uint32(x) << 16)) }

func modelBF16(v float64) uint16 {
	if math.IsNaN(v) {
		return 0x7FFF
	}
	code := uint16(nearest(math.Abs(v), 0x7F80, func(code int) float64 { return magnitude(code, 7, 127) }))
	if math.Signbit(v) {
		code |= 0x8000
	}
	return code
}

func decodeFP16(x uint16) float64 {
	v := magnitude(int(x&0x7FFF), 10, 15)
	if x&0x7FFF >= 0x7C00 {
		v = map[bool]float64{true: math.Inf(1), false: math.NaN()}[x&0x3FF == 0]
	}
	return math.Copysign(v, -float64(x>>15)+0.5)
}

func modelFP16(v float64) uint16 {
	if math.IsNaN(v) {
		return 0x7FFF
	}
	code := uint16(nearest(math.Abs(v), 0x7C00, func(code int) float64 { return magnitude(code, 10, 15) }))
	if math.Signbit(v) {
		code |= 0x8000
	}
	return code
}

// decode returns value i of a row, in which an FP32 value takes two words.
func decode(e layout.Element, row []uint16, i int) float64 {
	switch e {
	case layout.ElementBF16:
		return decodeBF16(row[i])
	case layout.ElementFP16:
		return decodeFP16(row[i])
	}
	return float64(math.Float32frombits(uint32(row[2*i]) | uint32(row[2*i+1])<<16))
}

// encode rounds v to the words of one value.
func encode(e layout.Element, v float64) []uint16 {
	switch {
	case e == layout.ElementBF16:
		return []uint16{modelBF16(v)}
	case e == layout.ElementFP16:
		return []uint16{modelFP16(v)}
	case math.IsNaN(v):
		return []uint16{0xFFFF, 0x7FFF}
	}
	bits := math.Float32bits(float32(v))
	return []uint16{uint16(bits), uint16(bits >> 16)}
}

func modelFP8(v float64) byte {
	if math.IsNaN(v) {
		return 0x7F
	}
	code := byte(nearest(math.Abs(v), 0x7E, func(code int) float64 { return magnitude(code, 3, 7) }))
	if math.Signbit(v) {
		code |= 0x80
	}
	return code
}

func modelSum(e layout.Element, terms []Term, rows [][]uint16, n int) (out []uint16) {
	for i := range n {
		var acc float64
		var stack []float64
		for j, t := range terms {
			for range t.Open {
				stack, acc = append(stack, acc), 0
			}
			acc = modelFMA(float64(t.Weight), decode(e, rows[j], i), acc)
			for range t.Close {
				acc = modelFMA(1, decode(e, encode(e, acc), 0), stack[len(stack)-1])
				stack = stack[:len(stack)-1]
			}
		}
		out = append(out, encode(e, acc)...)
	}
	return out
}

func modelCast(row []uint16, pow2 bool) (out []byte, scales []float32) {
	for ; len(row) > 0; row = row[min(128, len(row)):] {
		block := row[:min(128, len(row))]
		a := float64(float32(1e-4))
		for _, x := range block {
			if v := math.Abs(decodeBF16(x)); v > a {
				a = v
			}
		}
		scale, factor := modelMul(a, modelDiv(1, 448)), modelDiv(448, a)
		if pow2 {
			power := math.Ldexp(1, -126)
			for power < scale {
				power *= 2
			}
			scale, factor = power, modelDiv(1, power)
		}
		scales = append(scales, float32(scale))
		for _, x := range block {
			out = append(out, modelFP8(modelMul(decodeBF16(x), factor)))
		}
	}
	return out, scales
}

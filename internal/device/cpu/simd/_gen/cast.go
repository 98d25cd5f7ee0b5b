package main

import (
	"math"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

const (
	castBlock      = 128
	castAheadBytes = 4096
	// minNormal is the FP32 exponent field of FP8's smallest normal number, 2^-6.
	minNormal = 127 - 6
	// lostBits is how many more mantissa bits FP32 has than FP8.
	lostBits = 20
)

// caster holds the registers and constants of a cast.
type caster struct {
	isa
	factor                         reg.VecPhysical
	tmp                            []reg.VecPhysical
	abs, inf, exponent, floor, gap reg.VecPhysical
	null                           reg.VecPhysical
	pool                           map[string]Mem
}

func genCast(set isa) {
	s := caster{isa: set, pool: map[string]Mem{}}
	s.constants()
	name := "cast" + s.name
	TEXT(name, NOSPLIT, "func(dst, scales, src *byte, blocks int, pow2 bool)")
	Doc(name + " casts blocks > 0 whole blocks of 128 channels.")
	Pragma("noescape")
	dst := Load(Param("dst"), GP64())
	scales := Load(Param("scales"), GP64())
	src := Load(Param("src"), GP64())
	blocks := Load(Param("blocks"), GP64())
	pow2 := Load(Param("pow2"), GP8())

	s.factor, s.tmp, s.null = s.vec(), s.vecs(6), s.vec()
	s.zero(s.null)
	s.abs, s.inf = s.words(0x7FFF), s.words(0x7F80)
	s.exponent, s.floor, s.gap = s.dwords(0x7F800000), s.dwords(minNormal<<23), s.dwords(lostBits<<23)
	next := s.vec()

	Comment("A block's factor is worked out one block early, to hide its long chain of latencies.")
	s.scale("first", Mem{Base: src}, Mem{Base: scales}, pow2, next)
	Label("block")
	VBROADCASTSS(next.AsX(), s.factor)
	prefetch(Mem{Base: src, Disp: castAheadBytes}, 2*castBlock)
	CMPQ(blocks, U8(1))
	JEQ(LabelRef("convert"))
	s.scale("next", Mem{Base: src, Disp: 2 * castBlock}, Mem{Base: scales, Disp: 4}, pow2, next)
	Label("convert")
	for at := 0; at < castBlock; at += s.bytes {
		a, b := s.tmp[4], s.tmp[5]
		s.convert(Mem{Base: src, Disp: 2 * at}, a)
		s.convert(Mem{Base: src, Disp: 2*at + s.bytes}, b)
		// Packing interleaves a and b by 8 bytes, which the permutation undoes.
		VPACKUSWB(b, a, a)
		if s.wide() {
			VMOVUPS(s.pool["order"], b)
			VPERMQ(a, b, a)
		} else {
			VPERMQ(U8(0xD8), a, a)
		}
		VMOVUPS(a, Mem{Base: dst, Disp: at})
	}
	ADDQ(U32(2*castBlock), src)
	ADDQ(U32(castBlock), dst)
	ADDQ(U8(4), scales)
	DECQ(blocks)
	JNZ(LabelRef("block"))
	VZEROUPPER()
	RET()
}

// constants defines the values that are read from memory for want of registers.
func (s *caster) constants() {
	define := func(name string, bytes int, qword func(i int) uint64) {
		s.pool[name] = GLOBL(name+s.name, RODATA|NOPTR)
		for i := range bytes / 8 {
			DATA(8*i, U64(qword(i)))
		}
	}
	fill := func(name string, bytes int, dword uint32) {
		define(name, bytes, func(int) uint64 { return uint64(dword)<<32 | uint64(dword) })
	}
	const bothWords = 0x00010001
	fill("fold", s.bytes, 1<<16|16)
	fill("bias", s.bytes, (minNormal+lostBits)<<3*bothWords)
	fill("nan", s.bytes, 0x7F*bothWords)
	fill("finite", s.bytes, 0x7F7F*bothWords)
	fill("least", 8, math.Float32bits(1e-4))
	fill("top", 8, math.Float32bits(448))
	fill("inverseTop", 8, math.Float32bits(1.0/448))
	fill("one", 8, math.Float32bits(1))
	fill("mantissa", 16, 1<<23-1)
	if s.wide() {
		define("order", s.bytes, func(i int) uint64 { return uint64(i%4*2 + i/4) })
	}
}

// scale stores the scale of the block at src, and leaves its factor in the first
// lane of factor.
func (s *caster) scale(label string, src, dst Mem, pow2 Op, factor reg.VecPhysical) {
	// The largest magnitude is the one closest below Inf. A NaN lies above Inf,
	// so its distance wraps around and loses.
	least, v := s.tmp[0], s.tmp[1]
	for at := 0; at < 2*castBlock; at += s.bytes {
		s.and(src.Offset(at), s.abs, v)
		if at == 0 {
			VPSUBW(v, s.inf, least)
			continue
		}
		VPSUBW(v, s.inf, v)
		VPMINUW(v, least, least)
	}
	if s.wide() {
		VEXTRACTI64X4(U8(1), least, v.AsY())
		VPMINUW(v.AsY(), least.AsY(), least.AsY())
	}
	a, scale, f := least.AsX(), v.AsX(), factor.AsX()
	VEXTRACTI128(U8(1), least.AsY(), scale)
	VPMINUW(scale, a, a)
	VPHMINPOSUW(a, a)
	VPSUBUSW(a, s.inf.AsX(), a)
	VPSLLD(U8(16), a, a)
	VMAXSS(s.pool["least"], a, a)
	VMULSS(s.pool["inverseTop"], a, scale)

	VMOVSS(s.pool["top"], f)
	TESTB(pow2, pow2)
	JZ(LabelRef(label + "_divide"))
	VPADDD(s.pool["mantissa"], scale, scale)
	VPAND(s.exponent.AsX(), scale, scale)
	VMOVAPS(scale, a)
	VMOVSS(s.pool["one"], f)
	Label(label + "_divide")
	VDIVSS(a, f, f)
	VMOVSS(scale, dst)
}

// convert turns a vector of BF16 values into FP8 values, one in each 16-bit lane
// of out. The rounding is that of toFP8 in package simd, which explains it.
func (s *caster) convert(src Mem, out Op) {
	x, abs, high, power := s.tmp[0], s.tmp[1], s.tmp[2], s.tmp[3]
	VMOVUPS(src, x)
	s.and(s.abs, x, abs)
	VPUNPCKLWD(abs, s.null, out)
	VPUNPCKHWD(abs, s.null, high)
	for _, q := range []Op{out, high} {
		VMULPS(s.factor, q, q)
		s.and(s.exponent, q, power)
		VPMAXSD(s.floor, power, power)
		VPADDD(s.gap, power, power)
		VADDPS(power, q, q)
		// The low half holds the steps and the high half exponent<<7, so this
		// gives 16 * (steps + exponent<<3).
		VPMADDWD(s.pool["fold"], q, q)
	}
	VPACKSSDW(high, out, out)
	VPSRLW(U8(4), out, out)
	VPSUBW(s.pool["bias"], out, out)
	VPSRLW(U8(15), x, x)
	VPSLLW(U8(7), x, x)
	s.or(x, out, out)

	// A NaN stays one, and an Inf becomes one, since its block's factor is 0.
	s.replaceAbove(abs, s.pool["finite"], s.pool["nan"], out)
}

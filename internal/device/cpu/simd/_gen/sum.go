package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// The layout of simd.Term, which a test there pins.
const (
	termRow    = 0
	termWeight = 8
	termOpen   = 12
	termClose  = 13
	termBytes  = 16
)

const (
	sumUnroll = 4
	maxDepth  = 2

	// A sum reads several rows at once, which keeps enough lines in flight.
	// Looking further ahead in each is slower.
	sumAheadBytes = 256
)

// summer holds the registers of a sum. A vector of BF16 values is summed in two
// vectors of FP32, one for its even lanes and one for its odd lanes, because a
// shift and a mask split it so without any shuffle.
type summer struct {
	isa
	first, last, at, stack        reg.Register
	acc, tmp                      []reg.VecPhysical
	weight                        reg.VecPhysical
	oddMask, abs, inf, almostHalf reg.VecPhysical
}

func genSum(set isa) {
	s := summer{isa: set}
	name := "sum" + s.name
	TEXT(name, 0, "func(dst *byte, terms *byte, count int, from, to int64, stream bool)")
	Doc(name+" sums the bytes [from, to) of the rows of count > 0 terms into dst,",
		"which takes the first of them. The length is a multiple of the vector size,",
		"and so is dst if stream is set.")
	Pragma("noescape")
	dst := Load(Param("dst"), GP64())
	s.first = Load(Param("terms"), GP64())
	s.last = Load(Param("count"), GP64())
	s.at = Load(Param("from"), GP64())
	end := Load(Param("to"), GP64())
	IMUL3Q(U8(termBytes), s.last, s.last)
	ADDQ(s.first, s.last)

	s.acc, s.tmp, s.weight = s.vecs(2*sumUnroll), s.vecs(3), s.vec()
	s.oddMask, s.abs, s.inf, s.almostHalf = s.dwords(0xFFFF0000), s.words(0x7FFF), s.words(0x7F80), s.words(0x7FFE)

	Comment("The accumulators of the enclosing groups wait in an aligned part of the frame.")
	s.stack = GP64()
	LEAQ(AllocLocal(maxDepth*len(s.acc)*s.bytes+lineBytes).Offset(lineBytes-1), s.stack)
	ANDQ(I8(-lineBytes), s.stack)

	eitherStore(func(prefix string, stream bool) {
		loop := func(label string, vectors int) {
			steps(label, s.at, end, vectors*s.bytes, func(label string) {
				acc := s.acc[:2*vectors]
				s.terms(label, acc)
				for i := range vectors {
					s.round(acc[2*i], acc[2*i+1])
					store(acc[2*i], Mem{Base: dst, Disp: i * s.bytes}, stream)
				}
				ADDQ(U32(vectors*s.bytes), dst)
			})
		}
		loop(prefix+"_many", sumUnroll)
		loop(prefix+"_one", 1)
	})
}

// terms emits the loop that adds one step of every term to acc.
func (s *summer) terms(label string, acc []reg.VecPhysical) {
	term, top, row := GP64(), GP64(), GP64()
	MOVQ(s.first, term)
	MOVQ(s.stack, top)
	for _, v := range acc {
		s.zero(v)
	}
	Label(label + "_term")
	repeat(label+"_open", Mem{Base: term, Disp: termOpen}, func() {
		for i, v := range acc {
			VMOVAPS(v, Mem{Base: top, Disp: i * s.bytes})
			s.zero(v)
		}
		ADDQ(U32(len(acc)*s.bytes), top)
	})

	MOVQ(Mem{Base: term, Disp: termRow}, row)
	ADDQ(s.at, row)
	VBROADCASTSS(Mem{Base: term, Disp: termWeight}, s.weight)
	prefetch(Mem{Base: row, Disp: sumAheadBytes}, len(acc)/2*s.bytes)
	even, odd := s.tmp[0], s.tmp[1]
	for i := 0; i < len(acc); i += 2 {
		VMOVUPS(Mem{Base: row, Disp: i / 2 * s.bytes}, even)
		s.widen(even, odd)
		VFMADD231PS(even, s.weight, acc[i])
		VFMADD231PS(odd, s.weight, acc[i+1])
	}

	repeat(label+"_close", Mem{Base: term, Disp: termClose}, func() {
		SUBQ(U32(len(acc)*s.bytes), top)
		for i := 0; i < len(acc); i += 2 {
			s.round(acc[i], acc[i+1])
			s.widen(acc[i], acc[i+1])
		}
		for i, v := range acc {
			VADDPS(Mem{Base: top, Disp: i * s.bytes}, v, v)
		}
	})
	ADDQ(U8(termBytes), term)
	CMPQ(term, s.last)
	JNE(LabelRef(label + "_term"))
}

// repeat emits a loop that runs body as often as the byte at count says.
func repeat(label string, count Mem, body func()) {
	left := GP32()
	MOVBLZX(count, left)
	TESTL(left, left)
	JZ(LabelRef(label + "_done"))
	Label(label)
	body()
	DECL(left)
	JNZ(LabelRef(label))
	Label(label + "_done")
}

// widen splits the BF16 values in even into FP32 values in even and odd.
func (s *summer) widen(even, odd Op) {
	s.and(s.oddMask, even, odd)
	VPSLLD(U8(16), even, even)
}

// round joins the FP32 values in even and odd into BF16 values in even.
//
// It works on 16-bit halves, so that one instruction serves both vectors.
// VCVTNE2PS2BF16 is of no use, since it flushes denormals. Arithmetic only gives
// quiet NaNs, which the high half alone identifies.
func (s *summer) round(even, odd Op) {
	low, abs, carry := s.tmp[0], s.tmp[1], s.tmp[2]
	VPSLLD(U8(16), odd, carry)
	VMOVAPS(even, low)
	s.mergeWords(carry, low, s.oddMask)
	VPSRLD(U8(16), even, even)
	s.mergeWords(odd, even, s.oddMask)

	// The average is (low + 0x7FFF + high&1) / 2, whose top bit is the carry.
	s.and(s.abs, even, abs)
	s.or(s.almostHalf, abs, carry)
	VPAVGW(low, carry, carry)
	VPSRLW(U8(15), carry, carry)
	VPADDW(carry, even, even)
	s.replaceAbove(abs, s.inf, s.abs, even)
}

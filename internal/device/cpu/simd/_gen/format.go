package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// format emits the part of a sum that depends on the type of the rows. In each
// method, acc has the FP32 vectors in which one vector of a row is summed.
type format interface {
	// add adds weight times the vector at row to acc.
	add(row Mem, weight Op, acc []reg.VecPhysical)
	// round rounds acc to the type, and leaves it in FP32.
	round(acc []reg.VecPhysical)
	// narrow turns acc into a vector of the type, in its first register.
	narrow(acc []reg.VecPhysical)
}

// element is a type of row.
type element struct {
	name string
	// accumulators is the number of FP32 vectors that a vector of the type fills.
	accumulators int
	// prepare loads the constants of the format, which may overwrite three registers tmp.
	prepare func(s *isa, tmp []reg.VecPhysical) format
}

const nan32 = 0x7FFFFFFF

var (
	bf16 = element{"BF16", 2, func(s *isa, tmp []reg.VecPhysical) format {
		return &bf16Format{s, tmp, s.dwords(0xFFFF0000), s.words(0x7FFF), s.words(0x7F80), s.words(0x7FFE)}
	}}
	fp16 = element{"FP16", 2, func(s *isa, tmp []reg.VecPhysical) format { return &fp16Format{s, tmp, s.dwords(nan32)} }}
	fp32 = element{"FP32", 1, func(s *isa, tmp []reg.VecPhysical) format { return &fp32Format{s, tmp[0], s.dwords(nan32)} }}
)

type fp32Format struct {
	*isa
	tmp, nan reg.VecPhysical
}

func (*fp32Format) add(row Mem, weight Op, acc []reg.VecPhysical) { VFMADD231PS(row, weight, acc[0]) }
func (*fp32Format) round([]reg.VecPhysical)                       {}
func (s *fp32Format) narrow(acc []reg.VecPhysical)                { s.replaceNaNs(acc[0], s.nan, s.tmp) }

// fp16Format sums each half of a vector in a vector of FP32. It converts with F16C,
// which keeps denormals, and which every CPU with AVX2 and FMA has.
type fp16Format struct {
	*isa
	tmp []reg.VecPhysical
	nan reg.VecPhysical
}

const toNearestEven = U8(0)

func (s *fp16Format) add(row Mem, weight Op, acc []reg.VecPhysical) {
	for i, v := range acc {
		VCVTPH2PS(row.Offset(i*s.bytes/2), s.tmp[i])
		VFMADD231PS(s.tmp[i], weight, v)
	}
}

func (s *fp16Format) round(acc []reg.VecPhysical) {
	for _, v := range acc {
		VCVTPS2PH(toNearestEven, v, s.half(v))
		VCVTPH2PS(s.half(v), v)
	}
}

// narrow relies on the conversion keeping a NaN's leading bits, which gives 0x7FFF.
func (s *fp16Format) narrow(acc []reg.VecPhysical) {
	for i, v := range acc {
		s.replaceNaNs(v, s.nan, s.tmp[i])
		VCVTPS2PH(toNearestEven, v, s.half(v))
	}
	s.joinHalves(acc[1], acc[0])
}

// bf16Format sums a vector's even lanes in one vector of FP32 and its odd lanes in
// another, because a shift and a mask split it so without any shuffle.
type bf16Format struct {
	*isa
	tmp                           []reg.VecPhysical
	oddMask, abs, inf, almostHalf reg.VecPhysical
}

func (s *bf16Format) add(row Mem, weight Op, acc []reg.VecPhysical) {
	even, odd := s.tmp[0], s.tmp[1]
	VMOVUPS(row, even)
	s.widen(even, odd)
	VFMADD231PS(even, weight, acc[0])
	VFMADD231PS(odd, weight, acc[1])
}

func (s *bf16Format) round(acc []reg.VecPhysical) {
	s.join(acc[0], acc[1])
	s.widen(acc[0], acc[1])
}

func (s *bf16Format) narrow(acc []reg.VecPhysical) { s.join(acc[0], acc[1]) }

// widen splits the BF16 values in even into FP32 values in even and odd.
func (s *bf16Format) widen(even, odd Op) {
	s.and(s.oddMask, even, odd)
	VPSLLD(U8(16), even, even)
}

// join rounds the FP32 values in even and odd to BF16 values in even.
//
// It works on 16-bit halves, so that one instruction serves both vectors.
// VCVTNE2PS2BF16 is of no use, since it flushes denormals. Arithmetic only gives
// quiet NaNs, which the high half alone identifies.
func (s *bf16Format) join(even, odd Op) {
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

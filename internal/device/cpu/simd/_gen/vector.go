package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

const lineBytes = 64

// isa emits the instructions in which AVX2 and AVX-512 differ.
//
// Vector registers are handed out here and not by avo, whose allocator would
// silently give AVX2 code the registers that only AVX-512 has.
type isa struct {
	name  string
	bytes int
	used  int
}

func (s *isa) wide() bool { return s.bytes == 64 }

// vec returns a vector register that this function has not used yet.
func (s *isa) vec() reg.VecPhysical {
	ymm := []reg.VecPhysical{
		reg.Y0, reg.Y1, reg.Y2, reg.Y3, reg.Y4, reg.Y5, reg.Y6, reg.Y7,
		reg.Y8, reg.Y9, reg.Y10, reg.Y11, reg.Y12, reg.Y13, reg.Y14, reg.Y15,
	}
	v := ymm[s.used]
	s.used++
	if s.wide() {
		return v.AsZ().(reg.VecPhysical)
	}
	return v
}

func (s *isa) vecs(n int) []reg.VecPhysical {
	vs := make([]reg.VecPhysical, n)
	for i := range vs {
		vs[i] = s.vec()
	}
	return vs
}

// dwords returns a register with value in every 32-bit lane.
func (s *isa) dwords(value uint32) reg.VecPhysical {
	v, r := s.vec(), GP32()
	MOVL(U32(value), r)
	VMOVD(r, v.AsX())
	VPBROADCASTD(v.AsX(), v)
	return v
}

// words returns a register with value in every 16-bit lane.
func (s *isa) words(value uint32) reg.VecPhysical { return s.dwords(value<<16 | value) }

func (s *isa) zero(v reg.VecPhysical) { VPXOR(v.AsX(), v.AsX(), v.AsX()) }

func (s *isa) and(a, b, dst Op) {
	if s.wide() {
		VPANDD(a, b, dst)
	} else {
		VPAND(a, b, dst)
	}
}

func (s *isa) or(a, b, dst Op) {
	if s.wide() {
		VPORD(a, b, dst)
	} else {
		VPOR(a, b, dst)
	}
}

// mergeWords takes the odd 16-bit lanes of odd and the even ones of even, and
// leaves the result in even. The mask has the odd lanes set.
func (s *isa) mergeWords(odd, even, mask Op) {
	if s.wide() {
		VPTERNLOGD(U8(0xD8), mask, odd, even)
	} else {
		VPBLENDW(U8(0xAA), odd, even, even)
	}
}

// replaceAbove sets the 16-bit lanes of dst to those of with, wherever key is
// greater than limit. It may overwrite key.
func (s *isa) replaceAbove(key, limit, with, dst Op) {
	if s.wide() {
		VPCMPGTW(limit, key, reg.K1)
		VMOVDQU16(with, reg.K1, dst)
	} else {
		VPCMPGTW(limit, key, key)
		VPBLENDVB(key, with, dst, dst)
	}
}

// replaceNaNs sets the FP32 lanes of v that are NaN to those of with. It may overwrite tmp.
func (s *isa) replaceNaNs(v, with, tmp Op) {
	const unordered = U8(3)
	if s.wide() {
		VCMPPS(unordered, v, v, reg.K1)
		VMOVAPS(with, reg.K1, v)
	} else {
		VCMPPS(unordered, v, v, tmp)
		VBLENDVPS(tmp, with, v, v)
	}
}

// half returns the low half of v.
func (s *isa) half(v reg.VecPhysical) reg.Register {
	if s.wide() {
		return v.AsY()
	}
	return v.AsX()
}

// joinHalves puts the low half of high into the high half of low.
func (s *isa) joinHalves(high, low reg.VecPhysical) {
	if s.wide() {
		VINSERTF64X4(U8(1), s.half(high), low, low)
	} else {
		VINSERTF128(U8(1), s.half(high), low, low)
	}
}

// store writes v to dst, which must be aligned to a vector if stream is set.
func store(v Op, dst Mem, stream bool) {
	if stream {
		VMOVNTPS(v, dst)
	} else {
		VMOVUPS(v, dst)
	}
}

// eitherStore emits body twice, chooses between the two by the parameter called
// stream, and returns. The body must start its labels with prefix.
func eitherStore(body func(prefix string, stream bool)) {
	stream := Load(Param("stream"), GP8())
	TESTB(stream, stream)
	JNZ(LabelRef("stream"))
	body("cached", false)
	VZEROUPPER()
	RET()
	Label("stream")
	body("stream", true)
	VZEROUPPER()
	RET()
}

// steps emits a loop that runs body and advances at by step, for as long as a
// whole step fits before end.
func steps(label string, at, end reg.Register, step int, body func(label string)) {
	next := GP64()
	Label(label)
	LEAQ(Mem{Base: at, Disp: step}, next)
	CMPQ(next, end)
	JGT(LabelRef(label + "_done"))
	body(label)
	MOVQ(next, at)
	JMP(LabelRef(label))
	Label(label + "_done")
}

// prefetch asks for the lines of a later step, which starts at from.
// Rows are scattered and only a few pages long, so the hardware prefetcher alone
// starts too late. A prefetch never faults, so it may run past the end of a row.
func prefetch(from Mem, step int) {
	for at := 0; at < step; at += lineBytes {
		PREFETCHT0(from.Offset(at))
	}
}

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
	// sumAccumulators is the number of FP32 vectors that an unrolled step sums in.
	sumAccumulators = 8
	maxDepth        = 2

	// A sum reads several rows at once, which keeps enough lines in flight.
	// Looking further ahead in each is slower.
	sumAheadBytes = 256
)

// summer holds the registers of a sum.
type summer struct {
	isa
	element
	format
	first, last, at, stack reg.Register
	acc                    []reg.VecPhysical
	weight                 reg.VecPhysical
}

func genSum(set isa, e element) {
	s := summer{isa: set, element: e}
	name := "sum" + e.name + set.name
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

	s.acc = s.vecs(sumAccumulators)
	tmp := s.vecs(3)
	s.weight = s.vec()
	s.format = e.prepare(&s.isa, tmp)

	Comment("The accumulators of the enclosing groups wait in an aligned part of the frame.")
	s.stack = GP64()
	LEAQ(AllocLocal(maxDepth*len(s.acc)*s.bytes+lineBytes).Offset(lineBytes-1), s.stack)
	ANDQ(I8(-lineBytes), s.stack)

	eitherStore(func(prefix string, stream bool) {
		loop := func(label string, vectors int) {
			steps(label, s.at, end, vectors*s.bytes, func(label string) {
				acc := s.acc[:e.accumulators*vectors]
				s.terms(label, acc)
				for i := range vectors {
					s.narrow(s.of(acc, i))
					store(s.of(acc, i)[0], Mem{Base: dst, Disp: i * s.bytes}, stream)
				}
				ADDQ(U32(vectors*s.bytes), dst)
			})
		}
		loop(prefix+"_many", sumAccumulators/e.accumulators)
		loop(prefix+"_one", 1)
	})
}

// of returns the accumulators of a step's i-th vector.
func (s *summer) of(acc []reg.VecPhysical, i int) []reg.VecPhysical {
	return acc[i*s.accumulators:][:s.accumulators]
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
	vectors := len(acc) / s.accumulators
	prefetch(Mem{Base: row, Disp: sumAheadBytes}, vectors*s.bytes)
	for i := range vectors {
		s.add(Mem{Base: row, Disp: i * s.bytes}, s.weight, s.of(acc, i))
	}

	repeat(label+"_close", Mem{Base: term, Disp: termClose}, func() {
		SUBQ(U32(len(acc)*s.bytes), top)
		for i := range vectors {
			s.round(s.of(acc, i))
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

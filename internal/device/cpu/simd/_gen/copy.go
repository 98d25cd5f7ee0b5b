package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

const (
	copyStepBytes  = 256
	copyAheadBytes = 2048
)

func genCopy(s isa) {
	name := "copy" + s.name
	TEXT(name, NOSPLIT, "func(dsts *uint64, count int, src uint64, bytes int64, stream bool)")
	Doc(name+" copies bytes, a multiple of 64, to each of count > 0 destinations.",
		"Each copy starts at the destination's first line boundary, and at the same",
		"offset in src.")
	Pragma("noescape")
	first := Load(Param("dsts"), GP64())
	last := Load(Param("count"), GP64())
	src := Load(Param("src"), GP64())
	bytes := Load(Param("bytes"), GP64())
	LEAQ(Mem{Base: first, Index: last, Scale: 8}, last)
	at := GP64()
	XORQ(at, at)
	data := s.vecs(4)

	// Each destination loads the step again, at its own alignment. All but the
	// first find it in the first-level cache.
	loop := func(label string, step int, stream bool) {
		steps(label, at, bytes, step, func(label string) {
			cursor, dst, offset := GP64(), GP64(), GP64()
			prefetch(Mem{Base: src, Index: at, Scale: 1, Disp: copyAheadBytes}, step)
			MOVQ(first, cursor)
			Label(label + "_dst")
			MOVQ(Mem{Base: cursor}, dst)
			MOVQ(dst, offset)
			NEGQ(offset)
			ANDQ(U8(lineBytes-1), offset)
			ADDQ(at, offset)
			for done := 0; done < step; done += len(data) * s.bytes {
				batch := data[:min(len(data), (step-done)/s.bytes)]
				for i, v := range batch {
					VMOVUPS(Mem{Base: src, Index: offset, Scale: 1, Disp: done + i*s.bytes}, v)
				}
				for i, v := range batch {
					store(v, Mem{Base: dst, Index: offset, Scale: 1, Disp: done + i*s.bytes}, stream)
				}
			}
			ADDQ(U8(8), cursor)
			CMPQ(cursor, last)
			JNE(LabelRef(label + "_dst"))
		})
	}
	eitherStore(func(prefix string, stream bool) {
		loop(prefix+"_many", copyStepBytes, stream)
		loop(prefix+"_one", lineBytes, stream)
	})
}

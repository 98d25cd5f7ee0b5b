package simd

import (
	"encoding/binary"

	"golang.org/x/sys/cpu"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// The kernels do whole vectors. This file deals with the ragged ends.

const lineBytes = 64

func (i isa) supported() bool {
	x := &cpu.X86
	switch i {
	case avx512:
		return avx2.supported() && x.HasAVX512F && x.HasAVX512BW && x.HasAVX512DQ && x.HasAVX512VL
	case avx2:
		return x.HasAVX2 && x.HasFMA
	default:
		return true
	}
}

// fence also serves the portable set, because Go's copy and clear may stream.
func (isa) fence() { storeFence() }

// toLine returns the distance from a up to the next line boundary.
func toLine(a mem.Addr) int64 { return int64(-a % lineBytes) }

func (i isa) copy(dsts []mem.Addr, src mem.Addr, bytes int64, stream bool) {
	var longestHead int64
	for _, dst := range dsts {
		longestHead = max(longestHead, toLine(dst))
	}
	body := (bytes - longestHead) &^ (lineBytes - 1)
	if i == portable || body <= 0 {
		copyPortable(dsts, src, bytes)
		return
	}
	if i == avx512 {
		copyAVX512((*uint64)(&dsts[0]), len(dsts), uint64(src), body, stream)
	} else {
		copyAVX2((*uint64)(&dsts[0]), len(dsts), uint64(src), body, stream)
	}
	if body == bytes {
		return
	}
	for _, dst := range dsts {
		head := toLine(dst)
		move(dst, src, 0, head)
		move(dst, src, head+body, bytes)
	}
}

func (i isa) sum(dst mem.Addr, e layout.Element, terms []Term, n int, stream bool) {
	size := e.Bytes()
	bytes := size * int64(n)
	if i == portable || bytes < lineBytes {
		sumPortable(dst, e, terms, n)
		return
	}
	head := toLine(dst) &^ (size - 1)
	tail := head + (bytes-head)&^(lineBytes-1)

	// A ragged end is cut from a whole line's sum. Nothing is stored twice, so
	// dst may be one of the rows.
	var line [lineBytes]byte
	out := mem.Slice[byte](dst, int(bytes))
	if head > 0 {
		i.sumLines(&line[0], e, terms, 0, lineBytes, false)
		copy(out[:head], line[:])
	}
	if head < tail {
		i.sumLines(&out[head], e, terms, head, tail, stream && head == toLine(dst))
	}
	if tail < bytes {
		i.sumLines(&line[0], e, terms, bytes-lineBytes, bytes, false)
		copy(out[tail:], line[lineBytes-(bytes-tail):])
	}
}

func (i isa) sumLines(dst *byte, e layout.Element, terms []Term, from, to int64, stream bool) {
	switch first, count := &mem.Bytes(terms)[0], len(terms); {
	case e == layout.ElementBF16 && i == avx512:
		sumBF16AVX512(dst, first, count, from, to, stream)
	case e == layout.ElementBF16:
		sumBF16AVX2(dst, first, count, from, to, stream)
	case e == layout.ElementFP16 && i == avx512:
		sumFP16AVX512(dst, first, count, from, to, stream)
	case e == layout.ElementFP16:
		sumFP16AVX2(dst, first, count, from, to, stream)
	case i == avx512:
		sumFP32AVX512(dst, first, count, from, to, stream)
	default:
		sumFP32AVX2(dst, first, count, from, to, stream)
	}
}

// castBlock is the number of values that share a scale in the vector routines.
const castBlock = 128

func (i isa) cast(dst, scales, src mem.Addr, n int, f layout.Format, global float32) {
	switch {
	case i == portable || f.Bits != 8 || f.Block() != castBlock || f.Scale == layout.ScaleE4M3:
		castPortable(dst, scales, src, n, f, global)
	case f.Scale != layout.ScaleUE8M0:
		i.castFP8(dst, mem.Slice[byte](scales, 4*f.Blocks(n)), src, n, f.Scale == layout.ScalePowerOfTwo)
	default:
		var powers [4 * 64]byte
		for at, most := 0, len(powers)/4*castBlock; at < n; at += most {
			i.castFP8(dst.Add(int64(at)), powers[:], src.Add(2*int64(at)), min(most, n-at), true)
			for block := range f.Blocks(min(most, n-at)) {
				*mem.At[byte](scales.Add(int64(at/castBlock + block))) = byte(binary.NativeEndian.Uint32(powers[4*block:]) >> 23)
			}
		}
	}
}

// castFP8 gives each block a scale of FP32.
func (i isa) castFP8(dst mem.Addr, scales []byte, src mem.Addr, n int, pow2 bool) {
	blocks, rest := n/castBlock, n%castBlock
	if blocks > 0 {
		i.castBlocks(mem.At[byte](dst), &scales[0], mem.At[byte](src), blocks, pow2)
	}
	if rest > 0 {
		// Padding with zeros does not change the block's scale.
		var in [2 * castBlock]byte
		var out [castBlock]byte
		done := int64(n - rest)
		copy(in[:], mem.Slice[byte](src.Add(2*done), 2*rest))
		i.castBlocks(&out[0], &scales[4*blocks], &in[0], 1, pow2)
		copy(mem.Slice[byte](dst.Add(done), rest), out[:])
	}
}

func (i isa) castBlocks(dst, scales, src *byte, blocks int, pow2 bool) {
	if i == avx512 {
		castAVX512(dst, scales, src, blocks, pow2)
	} else {
		castAVX2(dst, scales, src, blocks, pow2)
	}
}

//go:build !amd64

package simd

import (
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

func (i isa) supported() bool { return i == portable }

func (isa) fence() {}

func (isa) copy(dsts []mem.Addr, src mem.Addr, bytes int64, _ bool) { copyPortable(dsts, src, bytes) }

func (isa) sum(dst mem.Addr, e layout.Element, terms []Term, n int, _ bool) {
	sumPortable(dst, e, terms, n)
}

func (isa) cast(dst, scales, src mem.Addr, n int, f layout.Format, global float32) {
	castPortable(dst, scales, src, n, f, global)
}

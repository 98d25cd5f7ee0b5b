package main

import (
	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/sys/mem"
)

const hugePage = 2 << 20

// preferHugePages asks for huge pages within a new output on the host. Otherwise
// a fault for every 4 KiB takes longer than moving the rows does. It is only
// advice, and changes nothing for whoever frees the memory.
func preferHugePages(s mem.Span) {
	first, end := mem.Align(int64(s.Addr), hugePage), (int64(s.Addr)+s.Bytes)/hugePage*hugePage
	if end > first {
		_ = unix.Madvise(mem.Slice[byte](mem.Addr(first), int(end-first)), unix.MADV_HUGEPAGE)
	}
}

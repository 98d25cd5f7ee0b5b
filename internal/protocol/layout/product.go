package layout

import "github.com/shunter-ep/shunter/internal/sys/mem"

// Product is the one argument of the kernel that stands in for the experts' matrix product in a benchmark.
// Its blocks spend Ns on the experts, one after another, and each adds 1 to an expert's signal as it finishes that.
type Product struct {
	Signals mem.Ptr[uint32]
	Experts int64
	Ns      int64
}

package launch

import (
	"math/big"

	"github.com/dustin/go-humanize"
)

const (
	// ContextBytes is what a process's CUDA context takes of an H200.
	ContextBytes = 550 << 20
	// ProcessBytes covers a process's runtime and its staging.
	ProcessBytes = 32 << 20
)

// Size prints a number of bytes, which may be beyond 64 bits.
func Size(bytes float64) string {
	whole, _ := big.NewFloat(bytes).Int(nil)
	return humanize.BigIBytes(whole)
}

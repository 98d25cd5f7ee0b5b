package transport

import (
	"context"
	"log/slog"
	"net/netip"
	"time"

	"github.com/shunter-ep/shunter/internal/control/auth"
)

// Collective is the part of the control plane that set-up needs. Every rank of
// the job makes the same calls in the same order, one at a time.
type Collective interface {
	// AllGather returns every rank's data, indexed by rank. A lost rank's is nil.
	AllGather(ctx context.Context, data []byte) ([][]byte, error)
	// Agree returns nil if every rank passed nil. Otherwise it returns, on every
	// rank, an error that holds a failed rank's number and its message.
	Agree(ctx context.Context, err error) error
}

// Job is what one rank knows when it sets up a transport.
type Job struct {
	Rank  int
	Group Collective
	// Secret is proved by every TCP connection.
	Secret auth.Secret
	// Listen is the only address on which TCP listens. Peers must reach it.
	Listen netip.Addr
	// Rails is how many ports to use, where the rank has that many. 0 means the
	// GPU's share of the ports nearest to it, or every port without a GPU.
	// For TCP it is the number of links to each peer, and 0 means one.
	Rails int
	// GPU is the PCI bus id of the rank's GPU, as "0000:3b:00.0", or empty.
	GPU string
	// InGPUContext, if not nil, calls f with the CUDA context of the rank's GPU current.
	// A library that calls CUDA then makes no context of its own on another GPU.
	InGPUContext func(f func()) error
	// Getenv reads the NCCL_IB_* variables and their like; nil means the process's
	// environment and NCCL's files.
	Getenv func(string) string
	// Timeout bounds each step of set-up, and must be positive.
	Timeout time.Duration
	// Log may be nil.
	Log *slog.Logger
}

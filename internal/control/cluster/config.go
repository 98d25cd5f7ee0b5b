package cluster

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/shunter-ep/shunter/internal/control/launchenv"
)

const (
	// maxSize bounds the tables that are sized by the number of ranks.
	maxSize        = launchenv.MaxSize
	defaultTimeout = 300 * time.Second
)

// Config describes one rank of a group.
type Config struct {
	Rank, Size int

	// Addr is the host:port at which rank 0 listens for the others. Secret is the
	// job's secret, which is required unless Addr is on loopback.
	Addr, Secret string

	// AllGather, if set, takes the place of Addr and Secret. It returns every
	// rank's message in rank order; their lengths differ. Join calls it up to three
	// times, on its caller's goroutine, and sends a random secret through it.
	AllGather func(ctx context.Context, mine []byte) ([][]byte, error)

	// Invitation, if set, makes the rank take a lost one's place in the group that
	// gave it out, at that group's next Regroup. Addr and AllGather are then unused.
	Invitation string

	// Timeout bounds each wait for other ranks. Zero means 300 s.
	Timeout time.Duration

	// RanksPerNode, if positive, splits the ranks of each host into nodes of this
	// many, in rank order. NodeSizes instead cuts the whole group into runs of
	// consecutive ranks. Neither joins ranks that cannot share memory.
	RanksPerNode int
	NodeSizes    []int

	// Settings must be equal on all ranks.
	Settings map[string]string

	// Getenv reads the variables that choose a network interface. Nil means
	// os.Getenv.
	Getenv func(string) string

	// HeartbeatInterval, if not 0, replaces the constant heartbeatInterval.
	HeartbeatInterval time.Duration
}

// complete checks c and fills in its defaults.
func (c *Config) complete() error {
	switch {
	case c.Size < 1 || c.Size > maxSize:
		return fmt.Errorf("a group has from 1 to %d ranks, not %d", maxSize, c.Size)
	case c.Rank < 0 || c.Rank >= c.Size:
		return fmt.Errorf("rank %d is outside a group of %d: ranks run from 0 to %d", c.Rank, c.Size, c.Size-1)
	case c.Timeout < 0:
		return fmt.Errorf("the timeout is %v: it cannot be negative", c.Timeout)
	case c.RanksPerNode < 0:
		return fmt.Errorf("ranks per node is %d: it cannot be negative", c.RanksPerNode)
	case c.RanksPerNode > 0 && len(c.NodeSizes) > 0:
		return fmt.Errorf("both %d ranks per node and node sizes %v are set: give one of them", c.RanksPerNode, c.NodeSizes)
	}
	total := 0
	for _, n := range c.NodeSizes {
		if n < 1 || n > c.Size {
			return fmt.Errorf("node sizes %v: each must be from 1 to the group's %d ranks", c.NodeSizes, c.Size)
		}
		total += n
	}
	if total != 0 && total != c.Size {
		return fmt.Errorf("node sizes %v add up to %d, but the group has %d ranks", c.NodeSizes, total, c.Size)
	}
	if c.Timeout == 0 {
		c.Timeout = defaultTimeout
	}
	if c.HeartbeatInterval == 0 {
		c.HeartbeatInterval = heartbeatInterval
	}
	if c.Getenv == nil {
		c.Getenv = os.Getenv
	}
	return nil
}

package transporttest

import (
	"bytes"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/network/transport"
)

const (
	// A burst is more than a socket holds, so some of it is always on its way.
	burstWrites, burstWriteBytes = 16, 512 << 10
	burstBytes                   = burstWrites * burstWriteBytes
	// stragglerTime is how long late writes are given to land.
	stragglerTime = 300 * time.Millisecond
)

// burst starts writes that fill the first region of a peer.
func burst(from *Rank, peer, rail int) {
	for i := range burstWrites {
		// A link that is full or has failed has enough on its way.
		_ = from.Write(transport.Write{Peer: peer, Rail: rail, Src: at(1, 0), Dst: at(0, i*burstWriteBytes), Bytes: burstWriteBytes, Tag: transport.Tag(i)})
	}
}

// amidBursts returns two ranks, of which the first is in the middle of a burst over rail
// 1. The second has one on its way over rail 0, which the first has not read.
func amidBursts(t *testing.T, open Opener) []*Rank {
	ranks := Connect(t, open, twoRails(2), burstBytes, burstWriteBytes)
	copy(ranks[0].Memory[1], noise(burstWriteBytes, 1))
	burst(ranks[0], 1, 1)
	Until(t, ranks, func() bool { return ranks[1].Count(transport.Arrived) > 0 })
	burst(ranks[0], 1, 1)
	burst(ranks[1], 0, 0)
	return ranks
}

// staysClear checks that the first rank's writes no longer reach the second.
func staysClear(t *testing.T, ranks []*Rank) {
	t.Helper()
	clear(ranks[1].Memory[0])
	burst(ranks[0], 1, 1)
	start := time.Now()
	Until(t, ranks, func() bool { return time.Since(start) > stragglerTime })
	if !bytes.Equal(ranks[1].Memory[0], make([]byte, burstBytes)) {
		t.Error("a write landed afterwards")
	}
}

func shutRail(t *testing.T, open Opener) {
	ranks, cause := amidBursts(t, open), errors.New("it was shut")
	for range 2 {
		if err := ranks[1].Shut(0, 1, cause); err != nil {
			t.Fatal(err)
		}
	}
	staysClear(t, ranks)
	failures := slices.DeleteFunc(slices.Clone(ranks[1].Events), func(e transport.Event) bool { return e.Kind != transport.Failed })
	if len(failures) != 1 || failures[0].Rail != 1 || !errors.Is(failures[0].Err, cause) || !strings.Contains(failures[0].Err.Error(), "rail 1 to rank 0") {
		t.Errorf("the failures are %+v", failures)
	}
	if err := ranks[1].Shut(0, 2, cause); !errors.Is(err, transport.ErrRefused) {
		t.Errorf("shutting a rail that does not exist gave %v", err)
	}
	Post(t, ranks, ranks[0], transport.Write{Peer: 1, Src: at(1, 0), Bytes: 64, Tag: burstWrites})
	Until(t, ranks, func() bool { return ranks[1].has(transport.Arrived, 0, burstWrites) })
}

// closeAmidBursts closes a rank whose peer does not poll meanwhile, as if frozen.
func closeAmidBursts(t *testing.T, open Opener) {
	ranks := amidBursts(t, open)
	if err := ranks[1].Close(); err != nil {
		t.Fatal(err)
	}
	staysClear(t, ranks)
}

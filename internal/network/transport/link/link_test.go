package link_test

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
	"github.com/shunter-ep/shunter/internal/network/transport/tcp"
	"github.com/shunter-ep/shunter/internal/network/transport/transporttest"
)

// A damage changes a write, and reports whether it is still to be sent.
type damage func(*link.Layout, *link.Link, *transport.Write) (send bool)

// A faultyDriver damages the writes of rank 1 to rank 2 on its first port. Its ports have
// names, and their positions start from first.
type faultyDriver struct {
	link.Driver
	damage damage
	first  int
}

func (d faultyDriver) Ports() (ports []link.Port) {
	for i := range d.Driver.Ports() {
		ports = append(ports, link.Port{Name: fmt.Sprint("nic", d.first+i), Speed: 1, Position: d.first + i})
	}
	return ports
}

type faultyDevice struct {
	link.Device
	damage damage
	layout *link.Layout
}

func (d faultyDriver) Open(y *link.Layout) (link.Device, error) {
	device, err := d.Driver.Open(y)
	return faultyDevice{device, d.damage, y}, err
}

func (d faultyDevice) Post(l *link.Link, w transport.Write) error {
	if d.layout.Job.Rank == 1 && l.Peer.Rank == 2 && l.Port == 0 && !d.damage(d.layout, l, &w) {
		return nil
	}
	return d.Device.Post(l, w)
}

func truncate(_ *link.Layout, _ *link.Link, w *transport.Write) bool {
	w.Bytes--
	return true
}

// connectAll returns the errors of three ranks with one rail. Rank 2's is at a position.
func connectAll(t *testing.T, d damage, position int) []error {
	jobs := transporttest.Jobs(3)
	return transporttest.Each(3, func(rank int) error {
		job := jobs[rank]
		job.Timeout = 4 * time.Second
		_, err := link.Connect(t.Context(), job, faultyDriver{tcp.New(job), d, rank / 2 * position}, transporttest.Others(rank, 3), nil)
		return err
	})
}

func TestSetUpNamesTheLinkThatFailsItsTest(t *testing.T) {
	for want, d := range map[string]damage{
		"rank 2: 1 of 2 links failed a test write, given 2s: rail 0 to rank 1 (nic0 to nic0): the write from it did not arrive": func(y *link.Layout, l *link.Link, w *transport.Write) bool {
			y.Sent(l, w.Tag, w.Bytes)
			return false
		},
		"rail 0 to rank 1 (nic0 to nic0): the write from it arrived with wrong bytes": truncate,
		"rail 0 to rank 2 (nic0 to nic0): the write to it did not complete":           func(*link.Layout, *link.Link, *transport.Write) bool { return false },
	} {
		t.Run("", func(t *testing.T) {
			t.Parallel()
			for rank, err := range connectAll(t, d, 0) {
				if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "rail-only") {
					t.Errorf("rank %d got %v, want %q", rank, err, want)
				}
			}
		})
	}
}

func TestAFailedLinkBetweenPositionsSuggestsARailOnlyNetwork(t *testing.T) {
	for rank, err := range connectAll(t, truncate, 3) {
		if err == nil || !strings.Contains(err.Error(), "(nic3 to nic0)") || !strings.Contains(err.Error(), "rail-only network") {
			t.Errorf("rank %d got %v", rank, err)
		}
	}
}

// warningCounter counts the lines that name the damaged rail.
type warningCounter struct{ atomic.Int32 }

func (c *warningCounter) Write(line []byte) (int, error) {
	if strings.Contains(string(line), "is left out") && strings.Contains(string(line), "rail 0 to rank 1 (nic0 to nic0)") {
		c.Add(1)
	}
	return len(line), nil
}

func TestARailThatFailsItsTestIsLeftOutIfAnotherPasses(t *testing.T) {
	var warnings warningCounter
	ranks := transporttest.Connect(t, func(ctx context.Context, job transport.Job, peers []int, regions []transport.Region) (transport.Endpoint, error) {
		job.Rails, job.Log = 2, slog.New(slog.NewTextHandler(&warnings, nil))
		return link.Connect(ctx, job, faultyDriver{Driver: tcp.New(job), damage: truncate}, peers, regions)
	}, transporttest.Jobs(3), 64)
	for _, rails := range [][]transport.Rail{ranks[1].Rails(2), ranks[2].Rails(1)} {
		if len(rails) != 1 || rails[0].Name != "nic1 to nic1" {
			t.Fatalf("the damaged link has the rails %v", rails)
		}
	}
	if len(ranks[0].Rails(1)) != 2 || len(ranks[2].Rails(0)) != 2 || warnings.Load() != 1 {
		t.Errorf("the other links have the rails %v and %v, after %d warnings", ranks[0].Rails(1), ranks[2].Rails(0), warnings.Load())
	}
	copy(ranks[1].Memory[0], "wagon")
	transporttest.Post(t, ranks, ranks[1], transport.Write{Peer: 2, Bytes: 5})
	transporttest.Until(t, ranks, func() bool { return ranks[2].Count(transport.Arrived) > 0 })
	if got := string(ranks[2].Memory[0][:5]); got != "wagon" {
		t.Errorf("%q arrived", got)
	}
}

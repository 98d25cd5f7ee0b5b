package link_test

import (
	"strings"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
	"github.com/shunter-ep/shunter/internal/network/transport/tcp"
	"github.com/shunter-ep/shunter/internal/network/transport/transporttest"
)

// A faultyDriver changes what its device does with writes on rail 1 to rank 2.
type faultyDriver struct {
	link.Driver
	damage func(*link.Layout, *link.Link, *transport.Write) (send bool)
}

type faultyDevice struct {
	link.Device
	faultyDriver
	layout *link.Layout
}

func (s faultyDriver) Open(y *link.Layout) (link.Device, error) {
	d, err := s.Driver.Open(y)
	return faultyDevice{d, s, y}, err
}

func (d faultyDevice) Post(l *link.Link, w transport.Write) error {
	if d.layout.Job.Rank == 1 && l.Peer.Rank == 2 && l.Rail == 1 && !d.damage(d.layout, l, &w) {
		return nil
	}
	return d.Device.Post(l, w)
}

func TestSetUpNamesTheLinkThatFailsItsTest(t *testing.T) {
	for want, damage := range map[string]func(*link.Layout, *link.Link, *transport.Write) bool{
		"rank 2: 1 of 4 links failed a test write, given 1s: rail 1 to rank 1 (127.0.0.1 to 127.0.0.1): the write from it did not arrive": func(y *link.Layout, l *link.Link, w *transport.Write) bool {
			y.Sent(l, w.Tag, w.Bytes)
			return false
		},
		"rail 1 to rank 1 (127.0.0.1 to 127.0.0.1): the write from it arrived with wrong bytes": func(_ *link.Layout, _ *link.Link, w *transport.Write) bool {
			w.Bytes--
			return true
		},
		"rail 1 to rank 2 (127.0.0.1 to 127.0.0.1): the write to it did not complete": func(*link.Layout, *link.Link, *transport.Write) bool { return false },
	} {
		t.Run("", func(t *testing.T) {
			t.Parallel()
			jobs := transporttest.Jobs(3)
			for rank, err := range transporttest.Each(3, func(rank int) error {
				job := jobs[rank]
				job.Rails, job.Timeout = 2, 2*time.Second
				_, err := link.Connect(t.Context(), job, faultyDriver{tcp.New(job), damage}, transporttest.Others(rank, 3), nil)
				return err
			}) {
				if err == nil || !strings.Contains(err.Error(), want) {
					t.Errorf("rank %d got %v, want %q", rank, err, want)
				}
			}
		})
	}
}

package bench

import (
	"context"
	"errors"
	"time"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cuda"
	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// nicQueue is the most writes that a paced NIC has under way.
const nicQueue = 4096

// pacedNIC is the transport of a rank that stands for all. Writes leave one after another at the NIC's
// rate, and come back after its latency as those of the node that is as far behind as their target is
// ahead. A write whose bytes have not been copied by then arrives late.
type pacedNIC struct {
	job     *job
	regions []transport.Region
	copies  *cuda.CopyQueue
	rails   []transport.Rail
	woken   chan struct{}
	// free is when the wire has carried all writes.
	free time.Time
	// writes is a ring, which has those from arrived up to written.
	writes  [nicQueue]pacedWrite
	written int64
	arrived int64
}

type pacedWrite struct {
	transport.Write
	due time.Time
	// copy is its number in the queue of copies.
	copy uint32
}

func newPacedNIC(j *job, gpu device.Device, regions []transport.Region) (*pacedNIC, error) {
	copies, err := gpu.(*cuda.Device).NewCopyQueue(j.NICRate)
	n := &pacedNIC{job: j, regions: regions, copies: copies, rails: []transport.Rail{{Name: "paced", Speed: j.NICRate}}, woken: make(chan struct{}, 1)}
	return n, err
}

// during lets the NIC copy while f runs, which must wait for the calls that it makes.
func (n *pacedNIC) during(ctx context.Context, f func() error) error {
	err := n.copies.Start(ctx)
	if err == nil {
		err = f()
	}
	return errors.Join(err, n.copies.Stop(ctx))
}

// Write implements transport.Endpoint.
func (n *pacedNIC) Write(w transport.Write) error {
	if n.written-n.arrived == nicQueue {
		return transport.ErrFull
	}
	write := pacedWrite{Write: w}
	to, from := n.regions[w.Dst.Region].Addr.Add(w.Dst.Offset), n.regions[w.Src.Region].Addr.Add(w.Src.Offset)
	if n.regions[w.Src.Region].GPU {
		var ok bool
		if write.copy, ok = n.copies.Copy(to, from, w.Bytes); !ok {
			return transport.ErrFull
		}
	} else {
		copy(mem.Slice[byte](to, int(w.Bytes)), mem.Slice[byte](from, int(w.Bytes)))
	}
	if now := time.Now(); now.After(n.free) {
		n.free = now
	}
	n.free = n.free.Add(time.Duration(float64(w.Bytes)/n.job.NICRate*1e9 + 1))
	write.due = n.free.Add(n.job.NICLatency)
	n.writes[n.written%nicQueue] = write
	n.written++
	return nil
}

// Poll implements transport.Endpoint.
func (n *pacedNIC) Poll(events []transport.Event) (found int) {
	for ; n.arrived < n.written && found+2 <= len(events); n.arrived, found = n.arrived+1, found+2 {
		w := &n.writes[n.arrived%nicQueue]
		if time.Until(w.due) > 0 || !n.copies.Done(w.copy) {
			break
		}
		events[found] = transport.Event{Kind: transport.Arrived, Peer: len(n.job.Nodes) - w.Peer, Tag: w.Tag}
		events[found+1] = transport.Event{Kind: transport.Sent, Peer: w.Peer, Tag: w.Tag, Bytes: w.Bytes}
	}
	return found
}

// Sleep implements transport.Endpoint.
func (n *pacedNIC) Sleep(timeout time.Duration) {
	if n.arrived < n.written {
		timeout = min(timeout, time.Until(n.writes[n.arrived%nicQueue].due))
	}
	select {
	case <-n.woken:
	case <-time.After(timeout):
	}
}

// Wake implements transport.Endpoint.
func (n *pacedNIC) Wake() {
	select {
	case n.woken <- struct{}{}:
	default:
	}
}

// Rails implements transport.Endpoint.
func (n *pacedNIC) Rails(int) []transport.Rail { return n.rails }

// Shut implements transport.Endpoint. Only a link with several rails is ever shut.
func (*pacedNIC) Shut(int, int, error) error { return errors.ErrUnsupported }

// Close implements transport.Endpoint.
func (n *pacedNIC) Close() error { return n.copies.Close() }

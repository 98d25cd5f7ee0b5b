package link

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/sys/clock"
)

const (
	// probeBytes fills the largest RDMA packet, so that a path whose MTU is too
	// small fails at set-up.
	probeBytes = 4096
	// Each link has room for the test write that it receives, then for the one
	// that it sends.
	probeStride = 2 * probeBytes
	// namedLinks is how many failed links an error spells out.
	namedLinks = 4
)

// probeState is how far the test of one link has come.
type probeState struct{ posted, sent, arrived, intact bool }

// probe sends a write each way over every link and checks what arrives.
func (e *endpoint) probe(ctx context.Context) error {
	job := e.layout.Job
	local := e.testLinks(ctx)

	// A peer's write may need this rank's polling to complete, so polling goes
	// on until all ranks are done.
	agreed := make(chan error, 1)
	go func() {
		agreed <- Agree(ctx, job, local)
		e.Wake()
	}()
	for len(agreed) == 0 {
		e.device.Progress()
		e.device.Sleep(10 * time.Millisecond)
	}
	if err := <-agreed; err != nil {
		return err
	}
	// No rank starts its own traffic, or closes, while another still polls here.
	for _, l := range e.layout.Links {
		if l.Err != nil {
			local = l.Err
		}
	}
	return Agree(ctx, job, local)
}

func (e *endpoint) testLinks(ctx context.Context) error {
	y := e.layout
	ctx, cancel := clock.WithTimeout(ctx, ConnectTimeout(y.Job))
	defer cancel()
	states := make([]probeState, len(y.Links))
	for _, l := range y.Links {
		fillPattern(e.probeMemory[l.Index*probeStride+probeBytes:][:probeBytes], y.Job.Rank, l.Peer.Rank, l.Rail)
	}
	events := make([]transport.Event, 64)
	for ctx.Err() == nil {
		waiting := false
		for i, l := range y.Links {
			s := &states[i]
			if l.Err == nil && !s.posted {
				s.posted = e.device.Post(l, y.TestWrite(l)) == nil
			}
			waiting = waiting || l.Err == nil && (!s.sent || !s.arrived)
		}
		if !waiting {
			break
		}
		n := e.Poll(events)
		for _, event := range events[:n] {
			e.noteProbe(event, states)
		}
		if n == 0 {
			e.Sleep(10 * time.Millisecond)
		}
	}
	return e.probeError(states)
}

// TestWrite returns the write that tests l. It touches none of the caller's
// regions, so after set-up it may stand in for a write of no bytes.
func (y *Layout) TestWrite(l *Link) transport.Write {
	region := len(y.Regions) - 1
	return transport.Write{
		Peer: l.Peer.Rank, Rail: l.Rail, Bytes: probeBytes, Tag: transport.Tag(l.Rail),
		Src: transport.Place{Region: region, Offset: int64(l.Index)*probeStride + probeBytes},
		Dst: transport.Place{Region: region, Offset: l.Peer.probeOffset + int64(l.Rail)*probeStride},
	}
}

func (e *endpoint) noteProbe(event transport.Event, states []probeState) {
	links := e.byRank[event.Peer].Links
	if int(event.Tag) >= len(links) {
		return
	}
	l := links[event.Tag]
	switch s := &states[l.Index]; event.Kind {
	case transport.Sent:
		s.sent = true
	case transport.Arrived:
		want := make([]byte, probeBytes)
		fillPattern(want, event.Peer, e.layout.Job.Rank, l.Rail)
		s.arrived, s.intact = true, bytes.Equal(want, e.probeMemory[l.Index*probeStride:][:probeBytes])
	}
}

func (e *endpoint) probeError(states []probeState) error {
	var faults []string
	for i, l := range e.layout.Links {
		switch s := states[i]; {
		case l.Err != nil:
			faults = append(faults, l.Err.Error())
		case !s.sent:
			faults = append(faults, l.String()+": the write to it did not complete")
		case !s.arrived:
			faults = append(faults, l.String()+": the write from it did not arrive")
		case !s.intact:
			faults = append(faults, l.String()+": the write from it arrived with wrong bytes")
		}
	}
	if len(faults) == 0 {
		return nil
	}
	return fmt.Errorf("%d of %d links failed a test write, given %v: %s; check the cabling, routes and MTU between these ports, or leave them out with NCCL_IB_HCA",
		len(faults), len(states), ConnectTimeout(e.layout.Job), strings.Join(faults[:min(len(faults), namedLinks)], "; "))
}

// fillPattern fills b with bytes that differ for each direction of each link.
func fillPattern(b []byte, from, to, rail int) {
	random := rand.NewPCG(uint64(from)<<32|uint64(to), uint64(rail))
	for i := 0; i < len(b); i += 8 {
		binary.LittleEndian.PutUint64(b[i:], random.Uint64())
	}
}

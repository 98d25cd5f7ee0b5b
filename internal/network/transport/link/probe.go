package link

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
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
	// probeStall ends the test once no link has made progress for that long. It lets a
	// NIC resend a packet three times, at the default of NCCL_IB_TIMEOUT.
	probeStall = 15 * time.Second
)

// probeState is how far the test of one link has come. The link gets a write for each of
// its paths, and the first three fields count those.
type probeState struct {
	posted, sent, arrived int
	damaged               bool
}

// probe sends writes each way over every link and checks what arrives. It reports
// whether some rank has links to leave out, and adds this rank's to e.leftOut.
func (e *endpoint) probe(ctx context.Context) (again bool, err error) {
	job := e.layout.Job
	states := e.testLinks(ctx)

	// A peer's write may need this rank's polling to complete, so polling goes
	// on until all ranks are done.
	agreed := make(chan error, 1)
	go func() {
		agreed <- Agree(ctx, job, nil)
		e.Wake()
	}()
	for len(agreed) == 0 {
		e.device.Progress()
		e.device.Sleep(10 * time.Millisecond)
	}
	if err := <-agreed; err != nil {
		return false, err
	}
	// No rank starts its own traffic, or closes, while another still polls here.
	failed := []railID{}
	for i, l := range e.layout.Links {
		if states[i].fault(l) != "" {
			failed = append(failed, railID{l.Peer.Rank, l.pairing})
		}
	}
	all, err := Exchange(ctx, job, failed, nil)
	if err != nil {
		return false, err
	}
	if again, err = e.leaveOut(all); !again {
		return false, err
	}
	if err := Agree(ctx, job, cmp.Or(err, e.probeError(states))); err != nil {
		return false, err
	}
	for i, l := range e.layout.Links {
		if fault := states[i].fault(l); fault != "" {
			job.Log.Warn("a rail failed its test write and is left out, so the others carry its share", "rank", job.Rank, "reason", fault)
		}
	}
	return true, nil
}

// leaveOut takes every rank's failed links, and reports whether there are any. A link
// that has failed at either end is left out at both.
func (e *endpoint) leaveOut(all [][]byte) (some bool, _ error) {
	self := e.layout.Job.Rank
	for rank, data := range all {
		var failed []railID
		if data != nil && json.Unmarshal(data, &failed) != nil {
			return false, fmt.Errorf("rank %d described its failed links wrongly", rank)
		}
		for _, id := range failed {
			if some = true; rank == self {
				e.leftOut[id] = true
			} else if id.Peer == self {
				e.leftOut[railID{rank, id.Pairing}] = true
			}
		}
	}
	return some, nil
}

func probeTimeout(job transport.Job) time.Duration { return min(ConnectTimeout(job), probeStall) }

func (e *endpoint) testLinks(ctx context.Context) []probeState {
	y := e.layout
	ctx, cancel := clock.WithTimeout(ctx, ConnectTimeout(y.Job))
	defer cancel()
	states := make([]probeState, len(y.Links))
	for _, l := range y.Links {
		fillPattern(e.probeMemory[l.Index*probeStride+probeBytes:][:probeBytes], y.Job.Rank, l.Peer.Rank, l.Rail)
	}
	events := make([]transport.Event, 64)
	for moved := clock.Now(); ctx.Err() == nil && clock.Since(moved) < probeStall; {
		waiting := false
		for i, l := range y.Links {
			s := &states[i]
			for l.Err == nil && s.posted < l.Paths && e.device.Post(l, y.TestWrite(l)) == nil {
				s.posted++
			}
			waiting = waiting || l.Err == nil && min(s.sent, s.arrived) < l.Paths
		}
		if !waiting {
			break
		}
		n := e.Poll(events)
		for _, event := range events[:n] {
			e.noteProbe(event, states)
			moved = clock.Now()
		}
		if n == 0 {
			e.Sleep(10 * time.Millisecond)
		}
	}
	return states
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
		s.sent++
	case transport.Arrived:
		want := make([]byte, probeBytes)
		fillPattern(want, event.Peer, e.layout.Job.Rank, l.Rail)
		s.arrived++
		s.damaged = s.damaged || !bytes.Equal(want, e.probeMemory[l.Index*probeStride:][:probeBytes])
	}
}

// fault says how a link has failed its test, or returns "".
func (s probeState) fault(l *Link) string {
	switch {
	case l.Err != nil:
		return l.Err.Error()
	case s.sent < l.Paths:
		return l.String() + ": the write to it did not complete"
	case s.arrived < l.Paths:
		return l.String() + ": the write from it did not arrive"
	case s.damaged:
		return l.String() + ": the write from it arrived with wrong bytes"
	}
	return ""
}

// probeError names the links that this rank has seen fail, to the peers that have no
// other link left.
func (e *endpoint) probeError(states []probeState) error {
	var faults []string
	var failed []*Link
	for i, l := range e.layout.Links {
		spare := slices.ContainsFunc(l.Peer.Links, func(other *Link) bool { return !e.leftOut[railID{l.Peer.Rank, other.pairing}] })
		if fault := states[i].fault(l); fault != "" && !spare {
			faults, failed = append(faults, fault), append(failed, l)
		}
	}
	if len(faults) == 0 {
		return nil
	}
	return fmt.Errorf("%d of %d links failed a test write, given %v: %s; check the cabling, routes and MTU between these ports, or leave them out with NCCL_IB_HCA%s",
		len(faults), len(states), probeTimeout(e.layout.Job), strings.Join(faults[:min(len(faults), namedLinks)], "; "), railOnlyHint(failed))
}

// railOnlyHint returns an addition to the error of failed links, if a rail-only network
// would explain them all.
func railOnlyHint(failed []*Link) string {
	if slices.ContainsFunc(failed, func(l *Link) bool { return !l.crosses }) {
		return ""
	}
	return "; the two ends are NICs at different positions in their hosts, which a rail-only network does not join: " +
		"there, every node needs ranks on the same GPUs with all their NICs up, and a lost rank must be replaced"
}

// fillPattern fills b with bytes that differ for each direction of each link.
func fillPattern(b []byte, from, to, rail int) {
	random := rand.NewPCG(uint64(from)<<32|uint64(to), uint64(rail))
	for i := 0; i < len(b); i += 8 {
		binary.LittleEndian.PutUint64(b[i:], random.Uint64())
	}
}

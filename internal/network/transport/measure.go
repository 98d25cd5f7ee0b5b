package transport

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// MeasureWriteBytes is the size of the writes that Measure makes.
const MeasureWriteBytes = 1 << 20

// Load is the traffic that Measure times. Both ends of a link must give the same
// BytesPerPeer and WindowBytes.
type Load struct {
	Peers        []int
	BytesPerPeer int64
	// Writes walk round a window of WindowBytes that starts at Src here and at
	// Dst on each peer, whose contents are lost. A window much smaller than the
	// real traffic stays in the cache and flatters the transport.
	Src, Dst    Place
	WindowBytes int64
}

// flow is the state of Measure for one peer.
type flow struct {
	posted   int64
	inFlight [MaxRails]int64
}

// Measure returns how long the bare endpoint takes to send BytesPerPeer to each
// peer while it receives as much from each. The peers call it at the same time.
// It consumes every event, so the ranks must meet at a barrier before it and
// after it, and nothing else may drive the endpoint meanwhile.
func Measure(ctx context.Context, ep Endpoint, load Load) (time.Duration, error) {
	if load.BytesPerPeer < 0 || load.WindowBytes <= 0 {
		return 0, fmt.Errorf("cannot measure %d bytes per peer in a window of %d bytes", load.BytesPerPeer, load.WindowBytes)
	}
	piece := min(MeasureWriteBytes, load.WindowBytes)
	pieces := (load.BytesPerPeer + piece - 1) / piece
	flows := make(map[int]*flow, len(load.Peers))
	for _, peer := range load.Peers {
		flows[peer] = new(flow)
	}
	defer context.AfterFunc(ctx, ep.Wake)()
	events := make([]Event, 64)
	start := time.Now()
	for left := 2 * pieces * int64(len(flows)); left > 0; {
		if err := ctx.Err(); err != nil {
			return 0, fmt.Errorf("measuring the transport, with %d sends and arrivals to go: %w", left, err)
		}
		posted := false
		for _, peer := range load.Peers {
			ok, err := flows[peer].post(ep, &load, peer, piece)
			if err != nil {
				return 0, err
			}
			posted = posted || ok
		}
		n := ep.Poll(events)
		for _, e := range events[:n] {
			f := flows[e.Peer]
			switch {
			case f == nil || e.Kind != Failed && e.Tag != 0: // It is left from earlier traffic.
			case e.Kind == Sent:
				f.inFlight[e.Rail] -= e.Bytes
				left--
			case e.Kind == Arrived:
				left--
			default:
				return 0, fmt.Errorf("measuring the transport: %w", e.Err)
			}
		}
		if n == 0 && !posted {
			ep.Sleep(10 * time.Millisecond)
		}
	}
	return time.Since(start), nil
}

// post starts the flow's next write, on the rail that would finish it first.
func (f *flow) post(ep Endpoint, load *Load, peer int, piece int64) (bool, error) {
	bytes := min(piece, load.BytesPerPeer-f.posted)
	if bytes == 0 {
		return false, nil
	}
	rails, best := ep.Rails(peer), 0
	for r := range rails {
		if float64(f.inFlight[r]+bytes)/rails[r].Speed < float64(f.inFlight[best]+bytes)/rails[best].Speed {
			best = r
		}
	}
	w := Write{Peer: peer, Rail: best, Src: load.Src, Dst: load.Dst, Bytes: bytes}
	at := f.posted % (load.WindowBytes / piece * piece)
	w.Src.Offset += at
	w.Dst.Offset += at
	if err := ep.Write(w); errors.Is(err, ErrFull) {
		return false, nil
	} else if err != nil {
		return false, fmt.Errorf("measuring the transport: %w", err)
	}
	f.posted += bytes
	f.inFlight[best] += bytes
	return true, nil
}

package doctor

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/sys/clock"
)

const (
	// A rank's writes leave the first half of its region, and land in the second.
	pieceBytes  = 1 << 20
	regionBytes = 2 * pieceBytes
	// A burst grows until it lasts long enough to time, or is the largest.
	firstBurstBytes, largestBurstBytes = 64 << 10, 64 << 20
	longEnough                         = 20 * time.Millisecond
	// A figure is the best of this many tries.
	tries = 3
	// answerBit is set in the tag of an answer. The other bits number the burst.
	answerBit transport.Tag = 1 << (transport.TagBits - 1)
)

// prober times one rail at a time. A write counts once the peer has answered it
// on the same rail, since a write that is Sent may still lie in a buffer.
type prober struct {
	transport.Endpoint
	linkTimeout time.Duration

	bursts transport.Tag
	// unanswered are the answers that have found no room yet.
	unanswered []transport.Write
	events     [64]transport.Event
}

// measure returns the link to a peer that answers, without its kind and sender.
func (p *prober) measure(ctx context.Context, peer, rail int) (link, error) {
	l := link{To: peer, Rail: rail}
	l.FromPort, l.ToPort, _ = strings.Cut(p.Rails(peer)[rail].Name, " to ")
	trip, err := p.best(ctx, peer, rail, 8, 0)
	if err != nil {
		return l, err
	}
	l.RoundTripUs = float64(trip) / float64(time.Microsecond)
	for bytes := int64(firstBurstBytes); ; bytes *= 4 {
		enough := longEnough
		if bytes == largestBurstBytes {
			enough = 0
		}
		elapsed, err := p.best(ctx, peer, rail, bytes, enough)
		if err != nil {
			return l, err
		}
		if elapsed >= enough {
			l.GBps = gbps(bytes, elapsed)
			return l, nil
		}
	}
}

// best returns the least time of a few bursts, or the first that is under enough.
func (p *prober) best(ctx context.Context, peer, rail int, bytes int64, enough time.Duration) (time.Duration, error) {
	var least time.Duration
	for try := 0; try == 0 || try < tries && least >= enough; try++ {
		start := time.Now()
		if err := p.burst(ctx, peer, rail, bytes); err != nil {
			return 0, err
		}
		if elapsed := time.Since(start); try == 0 || elapsed < least {
			least = elapsed
		}
	}
	return least, nil
}

// burst sends bytes, and returns once every piece has been answered.
func (p *prober) burst(ctx context.Context, peer, rail int, bytes int64) error {
	p.bursts++
	tag := p.bursts % answerBit
	w := transport.Write{Peer: peer, Rail: rail, Dst: transport.Place{Offset: pieceBytes}, Bytes: min(bytes, pieceBytes), Tag: tag}
	pieces, heard := bytes/w.Bytes, clock.Now()
	for posted, answered := int64(0), int64(0); answered < pieces; {
		for ; posted < pieces; posted++ {
			if err := p.Write(w); errors.Is(err, transport.ErrFull) {
				break
			} else if err != nil {
				return err
			}
		}
		for _, event := range p.step() {
			switch {
			case event.Kind == transport.Failed && event.Rail == rail:
				return event.Err
			case event.Kind == transport.Arrived && event.Tag == tag|answerBit:
				answered, heard = answered+1, clock.Now()
			}
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		if clock.Since(heard) > p.linkTimeout {
			return fmt.Errorf("a write of %d bytes got no answer in %v", w.Bytes, p.linkTimeout)
		}
	}
	return nil
}

// step answers what has arrived and returns the events, or sleeps if there are none.
func (p *prober) step() []transport.Event {
	events := p.events[:p.Poll(p.events[:])]
	for _, event := range events {
		if event.Kind == transport.Arrived && event.Tag&answerBit == 0 {
			p.unanswered = append(p.unanswered, transport.Write{Peer: event.Peer, Rail: event.Rail, Tag: event.Tag | answerBit})
		}
	}
	kept := p.unanswered[:0]
	for _, w := range p.unanswered {
		// After any other error, the sender finds the link dead.
		if errors.Is(p.Write(w), transport.ErrFull) {
			kept = append(kept, w)
		}
	}
	if p.unanswered = kept; len(events) == 0 {
		p.Sleep(10 * time.Millisecond)
	}
	return events
}

// answerDuring answers the peer until wait returns.
func (p *prober) answerDuring(wait func() error) error {
	done := make(chan error, 1)
	go func() {
		done <- wait()
		p.Wake()
	}()
	for len(done) == 0 {
		p.step()
	}
	return <-done
}

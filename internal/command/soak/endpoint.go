package soak

import (
	"sync/atomic"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/faulty"
)

// countingEndpoint watches a faulty endpoint from the rank's side, so that a scenario can tell
// whether its hazard arose.
type countingEndpoint struct {
	*faulty.Endpoint
	// rails has a bit for each rail that has taken a write.
	rails atomic.Uint32
	// unacknowledged counts, by peer and rail, the writes that have yet to be
	// reported as sent, and late is their sum.
	unacknowledged map[faulty.Link]int64
	late           atomic.Int64
	// shut counts the rails that the rank has shut.
	shut atomic.Int64
}

// Shut implements transport.Endpoint.
func (t *countingEndpoint) Shut(peer, rail int, cause error) error {
	t.shut.Add(1)
	return t.Endpoint.Shut(peer, rail, cause)
}

// Write implements transport.Endpoint.
func (t *countingEndpoint) Write(w transport.Write) error {
	err := t.Endpoint.Write(w)
	if err == nil {
		t.rails.Or(1 << w.Rail)
		t.unacknowledged[faulty.Link{Peer: w.Peer, Rail: w.Rail}]++
		t.late.Add(1)
	}
	return err
}

// Poll implements transport.Endpoint.
func (t *countingEndpoint) Poll(events []transport.Event) int {
	n := t.Endpoint.Poll(events)
	for _, event := range events[:n] {
		switch link := (faulty.Link{Peer: event.Peer, Rail: event.Rail}); event.Kind {
		case transport.Sent:
			t.unacknowledged[link]--
			t.late.Add(-1)
		case transport.Failed:
			t.late.Add(-t.unacknowledged[link])
			delete(t.unacknowledged, link)
		default:
		}
	}
	return n
}

package cluster

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/shunter-ep/shunter/internal/control/frame"
)

// A status is what is known of a rank. It only moves forward, so statuses can arrive twice
// or out of order.
type status struct {
	rank  int
	state state
	// collectives is how many a present rank is known to have entered. For a closed rank it is
	// one more than the number of the last that the rank saw complete.
	collectives uint64
}

type state byte

const (
	present state = iota
	closed
	dead
	// lost is for a rank that the epoch has never had. It is not passed on.
	lost
)

// statusBytes is the size on the wire of rank (4), state (1) and collectives (8).
const statusBytes = 13

func statusFrame(statuses []status) frame.Frame {
	body := make([]byte, 0, len(statuses)*statusBytes)
	for _, s := range statuses {
		body = append(binary.BigEndian.AppendUint32(body, uint32(s.rank)), byte(s.state))
		body = binary.BigEndian.AppendUint64(body, s.collectives)
	}
	return frame.Frame{Kind: frame.Statuses, Body: body}
}

func parseStatuses(body []byte, size int) ([]status, error) {
	if len(body)%statusBytes != 0 {
		return nil, fmt.Errorf("malformed statuses of %d bytes", len(body))
	}
	var statuses []status
	for b := range slices.Chunk(body, statusBytes) {
		s := status{int(binary.BigEndian.Uint32(b)), state(b[4]), binary.BigEndian.Uint64(b[5:])}
		if s.rank >= size || s.state > dead {
			return nil, fmt.Errorf("malformed status: state %d for rank %d of %d", s.state, s.rank, size)
		}
		statuses = append(statuses, s)
	}
	return statuses, nil
}

package cluster

import (
	"encoding/binary"
	"fmt"
	"io"
	"slices"
)

// A frame is the unit of every control connection. On the wire it is a header of
// kind (1 byte), rank (4), number (8) and the body's length (4), all big-endian,
// followed by the body.
type frame struct {
	kind   frameKind
	rank   int
	number uint64
	body   []byte
}

type frameKind byte

const (
	// frameHello opens a rendezvous: number is the group's size, body the host.
	frameHello frameKind = iota + 1
	// frameStep is rank's message in a step of the rendezvous. Toward rank 0,
	// number is how many milliseconds rank will wait.
	frameStep
	// frameRefusal ends a rendezvous or a fetch: body is the reason.
	frameRefusal
	// frameLink opens a link from rank: number is its linkRole.
	frameLink
	// framePart is rank's message in the round with this number.
	framePart
	// frameNews has a list of statuses as its body.
	frameNews
	// frameFetch asks for the files that are on offer in the round with this number.
	frameFetch
	// frameFiles announces number descriptors, which follow with one byte each.
	frameFiles
	// frameBeat is a heartbeat of the rank at the link's other end.
	frameBeat
	// framePulse says whether rank is silent, as saysSilent reads its number.
	framePulse
	// frameAnswer is rank's answer to the roll call in the high bits of number.
	frameAnswer
	// frameNotice is a notice from rank: its body begins with the topic.
	frameNotice
	// frameEvict says that rank is evicted off: body is the reason.
	frameEvict
	// frameMark has a mark of rank as its number.
	frameMark
	// frameOffer has rank's offer as its body. number is twice that of the commit, and one
	// more if the rank is ready.
	frameOffer
	// frameMembership has a membership.Message, and is all that is spoken at a door.
	frameMembership
)

const (
	headerBytes = 17
	// maxMessageBytes bounds what one rank gives to one collective call.
	maxMessageBytes = 16 << 20
	maxBodyBytes    = maxMessageBytes + 1
	// firstReadBytes is the most that is allocated on a length field's word alone.
	firstReadBytes = 64 << 10
)

func (f frame) appendTo(b []byte) []byte {
	b = append(slices.Grow(b, headerBytes+len(f.body)), byte(f.kind))
	b = binary.BigEndian.AppendUint32(b, uint32(f.rank))
	b = binary.BigEndian.AppendUint64(b, f.number)
	b = binary.BigEndian.AppendUint32(b, uint32(len(f.body)))
	return append(b, f.body...)
}

func writeFrame(w io.Writer, f frame) error {
	_, err := w.Write(f.appendTo(nil))
	return err
}

// readFrame reads one frame, and no further, whose rank is below size. The body
// grows only as its bytes arrive.
func readFrame(r io.Reader, size int) (frame, error) {
	var h [headerBytes]byte
	if _, err := io.ReadFull(r, h[:]); err != nil {
		return frame{}, err
	}
	f := frame{kind: frameKind(h[0]), rank: int(binary.BigEndian.Uint32(h[1:])), number: binary.BigEndian.Uint64(h[5:])}
	length := int(binary.BigEndian.Uint32(h[13:]))
	if f.rank >= size || length > maxBodyBytes {
		return frame{}, fmt.Errorf("malformed control message: %d bytes from rank %d of %d", length, f.rank, size)
	}
	for len(f.body) < length {
		have := len(f.body)
		grown := make([]byte, min(length, max(firstReadBytes, 4*have)))
		copy(grown, f.body)
		if _, err := io.ReadFull(r, grown[have:]); err != nil {
			return frame{}, err
		}
		f.body = grown
	}
	return f, nil
}

func (f frame) unexpected() error {
	return fmt.Errorf("unexpected control message of kind %d about rank %d", f.kind, f.rank)
}

// A status is what is known of a rank. It only moves forward, so news can arrive
// twice or out of order.
type status struct {
	rank  int
	state state
	// rounds is how many rounds a present rank is known to have entered, and one
	// more than the last round that a closed rank saw complete.
	rounds uint64
}

type state byte

const (
	present state = iota
	closed
	dead
	// lost is for a rank that the epoch has never had. It is not passed on.
	lost
)

// statusBytes is the size on the wire of rank (4), state (1) and rounds (8).
const statusBytes = 13

func newsFrame(news []status) frame {
	body := make([]byte, 0, len(news)*statusBytes)
	for _, s := range news {
		body = append(binary.BigEndian.AppendUint32(body, uint32(s.rank)), byte(s.state))
		body = binary.BigEndian.AppendUint64(body, s.rounds)
	}
	return frame{kind: frameNews, body: body}
}

func parseNews(body []byte, size int) ([]status, error) {
	if len(body)%statusBytes != 0 {
		return nil, fmt.Errorf("malformed news of %d bytes", len(body))
	}
	var news []status
	for b := range slices.Chunk(body, statusBytes) {
		s := status{int(binary.BigEndian.Uint32(b)), state(b[4]), binary.BigEndian.Uint64(b[5:])}
		if s.rank >= size || s.state > dead {
			return nil, fmt.Errorf("malformed news: state %d for rank %d of %d", s.state, s.rank, size)
		}
		news = append(news, s)
	}
	return news, nil
}

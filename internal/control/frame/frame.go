// Package frame encodes the messages of the control plane's connections.
package frame

import (
	"encoding/binary"
	"fmt"
	"io"
	"slices"
)

// Frame is one message. It is sent as a header of Kind (1 byte), Rank (4), Number (8) and
// the length of Body (4), all big-endian, followed by Body.
type Frame struct {
	Kind   Kind
	Rank   int
	Number uint64
	Body   []byte
}

// Kind says what a frame is for, and what its other fields mean.
type Kind byte

const (
	// Hello opens a rendezvous. Number is the group's size, and Body the host's name.
	Hello Kind = iota + 1
	// Phase is Rank's message in a phase of the rendezvous. Toward rank 0, Number is how many
	// milliseconds Rank will wait.
	Phase
	// Refusal ends a rendezvous or a fetch. Body is the reason.
	Refusal
	// Link opens a link of the mesh from Rank. Number says whether it belongs to the ring or
	// the tree, or is an extra link.
	Link
	// Part is Rank's message in the collective with this Number.
	Part
	// Statuses has a list of ranks' statuses as its Body.
	Statuses
	// Fetch asks for the files that are shared in the collective with this Number.
	Fetch
	// Files announces Number descriptors, which follow with one byte each.
	Files
	// Heartbeat comes from the rank at the link's other end.
	Heartbeat
	// Suspicion says that Rank is silent if Number is odd, and that it runs again if Number is
	// even.
	Suspicion
	// Answer is Rank's answer to the status poll in the high bits of Number.
	Answer
	// Notice is a notice from Rank. Body begins with the topic.
	Notice
	// Evict says that Rank is evicted. Body is the reason.
	Evict
	// Readiness has Rank's readiness for a safe point as its Number.
	Readiness
	// Offer has Rank's offer in a commit as its Body. Number is twice the commit's number,
	// plus one if the rank is ready.
	Offer
	// Membership has a membership.Message as its Body. A rank's listener takes no other kind.
	Membership
)

const (
	// HeaderBytes is the size of a frame without its body.
	HeaderBytes = 17
	// MaxMessageBytes bounds what one rank gives to one collective call.
	MaxMessageBytes = 16 << 20
	maxBodyBytes    = MaxMessageBytes + 1
	// firstReadBytes is the most that is allocated for a body before any of its bytes have
	// arrived, whatever length the header claims.
	firstReadBytes = 64 << 10
)

// AppendTo appends the encoded frame to b.
func (f Frame) AppendTo(b []byte) []byte {
	b = append(slices.Grow(b, HeaderBytes+len(f.Body)), byte(f.Kind))
	b = binary.BigEndian.AppendUint32(b, uint32(f.Rank))
	b = binary.BigEndian.AppendUint64(b, f.Number)
	b = binary.BigEndian.AppendUint32(b, uint32(len(f.Body)))
	return append(b, f.Body...)
}

// Write sends a frame in one call of w.
func Write(w io.Writer, f Frame) error {
	_, err := w.Write(f.AppendTo(nil))
	return err
}

// Read reads one frame, and no further, whose rank is below size. The body
// grows only as its bytes arrive.
func Read(r io.Reader, size int) (Frame, error) {
	var h [HeaderBytes]byte
	if _, err := io.ReadFull(r, h[:]); err != nil {
		return Frame{}, err
	}
	f := Frame{Kind: Kind(h[0]), Rank: int(binary.BigEndian.Uint32(h[1:])), Number: binary.BigEndian.Uint64(h[5:])}
	length := int(binary.BigEndian.Uint32(h[13:]))
	if f.Rank >= size || length > maxBodyBytes {
		return Frame{}, fmt.Errorf("malformed control message: %d bytes from rank %d of %d", length, f.Rank, size)
	}
	for len(f.Body) < length {
		have := len(f.Body)
		grown := make([]byte, min(length, max(firstReadBytes, 4*have)))
		copy(grown, f.Body)
		if _, err := io.ReadFull(r, grown[have:]); err != nil {
			return Frame{}, err
		}
		f.Body = grown
	}
	return f, nil
}

// Unexpected returns the error for a frame that does not belong where it arrived.
func (f Frame) Unexpected() error {
	return fmt.Errorf("unexpected control message of kind %d about rank %d", f.Kind, f.Rank)
}

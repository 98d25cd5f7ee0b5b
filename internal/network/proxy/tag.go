package proxy

import (
	"fmt"
	"math/bits"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

const (
	// leastNumberBits gives a message 128 pieces, which is several for every rail.
	leastNumberBits = 7
	// leastRoundBits tells the rounds in flight from several before them.
	leastRoundBits = 5
	// extraPieces are the header, the lead, and the short last piece of each run and each chunk.
	extraPieces = 2 + len(layout.SendDescriptor{}.Runs) + layout.MessageChunks
)

// piece names one write of a message. Number 0 is the header. The last piece
// says that it is, and so tells the receiver how many make the set.
type piece struct {
	round  layout.Round
	number int
	last   bool
}

// codec packs a piece into a tag. Below noticeMark come the low bits of its round, the
// mark of the last piece, and its number.
//
// The round has 12 bits unless a slot is over 864 MiB. So a repeated piece is recognised
// as a repeat until it is 4,093 rounds late.
type codec struct{ numberBits int }

// newCodec returns the codec for messages of up to that many bytes.
func newCodec(messageBytes int64) (codec, error) {
	pieces := (messageBytes+transport.MaxWriteBytes-1)/transport.MaxWriteBytes + int64(extraPieces)
	c := codec{max(leastNumberBits, bits.Len64(uint64(pieces-1)))}
	if c.roundBits() < leastRoundBits {
		return c, fmt.Errorf("slots of %d bytes are too large for the network: lower SHUNTER_HEAP", messageBytes)
	}
	return c, nil
}

func (c codec) roundBits() int { return transport.TagBits - 2 - c.numberBits }

// pieces returns the most pieces that a message can have.
func (c codec) pieces() int { return 1 << c.numberBits }

func (c codec) encode(p piece) transport.Tag {
	tag := transport.Tag(p.round)<<(c.numberBits+1) | transport.Tag(p.number)
	if p.last {
		tag |= 1 << c.numberBits
	}
	return tag & (noticeMark - 1)
}

// decode gives the piece the first round, from oldest on, that fits the tag.
func (c codec) decode(tag transport.Tag, oldest layout.Round) piece {
	ahead := (layout.Round(tag>>(c.numberBits+1)) - oldest) & (1<<c.roundBits() - 1)
	return piece{round: oldest + ahead, number: int(tag) & (c.pieces() - 1), last: tag>>c.numberBits&1 != 0}
}

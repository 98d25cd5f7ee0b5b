package tcp

import (
	"encoding/binary"
	"fmt"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// A frame is a header and then the bytes of one write. The header is, in little-
// endian order: a word with the tag, 7 bits of region and 4 of frameMark; the
// length in 4 bytes; and the offset in 8.
const (
	headerBytes = 16
	regionBits  = 7
	markShift   = transport.TagBits + regionBits
	frameMark   = 0xa
)

type header [headerBytes]byte

func (h *header) encode(w transport.Write) {
	binary.LittleEndian.PutUint32(h[0:], frameMark<<markShift|uint32(w.Dst.Region)<<transport.TagBits|uint32(w.Tag))
	binary.LittleEndian.PutUint32(h[4:], uint32(w.Bytes))
	binary.LittleEndian.PutUint64(h[8:], uint64(w.Dst.Offset))
}

// decode returns the frame's tag and the memory that its bytes fill.
func (h *header) decode(regions []transport.Region) (transport.Tag, []byte, error) {
	word := binary.LittleEndian.Uint32(h[0:])
	region := int(word >> transport.TagBits & (1<<regionBits - 1))
	bytes := int64(binary.LittleEndian.Uint32(h[4:]))
	offset := int64(binary.LittleEndian.Uint64(h[8:]))
	switch {
	case word>>markShift != frameMark:
		return 0, nil, fmt.Errorf("%w: the peer sent a malformed header that starts with %#08x", transport.ErrRefused, word)
	case region >= len(regions):
		return 0, nil, fmt.Errorf("%w: the peer wrote to region %d, which does not exist", transport.ErrRefused, region)
	case !link.Within(offset, bytes, regions[region].Bytes):
		return 0, nil, fmt.Errorf("%w: the peer wrote %d bytes at offset %d of region %d, which has %d bytes",
			transport.ErrRefused, bytes, offset, region, regions[region].Bytes)
	}
	return transport.Tag(word) & transport.MaxTag, mem.Slice[byte](regions[region].Addr.Add(offset), int(bytes)), nil
}

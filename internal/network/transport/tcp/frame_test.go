package tcp

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
	"github.com/shunter-ep/shunter/internal/network/transport/transporttest"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

func encodeFrame(region int, offset int64, tag transport.Tag, payload string) []byte {
	var h header
	h.encode(transport.Write{Dst: transport.Place{Region: region, Offset: offset}, Bytes: int64(len(payload)), Tag: tag})
	return append(h[:], payload...)
}

// Two regions lie in one buffer, with a gap before, between and after them.
const fuzzRegionBytes, fuzzBufferBytes = 64, 5 * 64

func regionStart(region uint32) uint64 { return uint64(2*region+1) * fuzzRegionBytes }

// interpret is a plain reading of a whole stream.
func interpret(data []byte) (buffer []byte, tags []transport.Tag, refused bool) {
	buffer = make([]byte, fuzzBufferBytes)
	for len(data) >= 16 {
		word, length, offset := binary.LittleEndian.Uint32(data), uint64(binary.LittleEndian.Uint32(data[4:])), binary.LittleEndian.Uint64(data[8:])
		region := word >> 21 & 127
		if word>>28 != 0xa || region > 1 || offset > fuzzRegionBytes || offset+length > fuzzRegionBytes {
			return buffer, tags, true
		}
		n := copy(buffer[regionStart(region)+offset:][:length], data[16:])
		if data = data[16+n:]; uint64(n) == length {
			tags = append(tags, transport.Tag(word&(1<<21-1)))
		}
	}
	return buffer, tags, false
}

// FuzzStream feeds the parser a stream in pieces of any size.
func FuzzStream(f *testing.F) {
	valid := slices.Concat(encodeFrame(0, 3, 1, "wagon"), encodeFrame(1, 64, transport.MaxTag, ""), encodeFrame(1, 54, 3, "locomotive"))
	for i, seed := range transporttest.Mutations(valid) {
		f.Add(seed, uint8(i%40))
	}
	_, buffer := transporttest.Region(f, fuzzBufferBytes)
	f.Fuzz(func(t *testing.T, data []byte, pieceBytes uint8) {
		clear(buffer)
		y := new(link.Layout)
		for region := range uint32(2) {
			y.Regions = append(y.Regions, transport.Region{Addr: mem.Of(buffer[regionStart(region):]), Bytes: fuzzRegionBytes})
		}
		var r receiver
		refused := false
		for piece := range slices.Chunk(data, 1+int(pieceBytes)) {
			if refused = r.parse(y, &link.Link{Peer: new(link.Peer)}, piece) != nil; refused {
				break
			}
		}
		var tags []transport.Tag
		for y.Events.Len() > 0 {
			tags = append(tags, y.Events.Pop().Tag)
		}
		wantBuffer, wantTags, wantRefused := interpret(data)
		if !bytes.Equal(buffer, wantBuffer) || !slices.Equal(tags, wantTags) || refused != wantRefused {
			t.Errorf("got %x, %v and %v, want %x, %v and %v", buffer, tags, refused, wantBuffer, wantTags, wantRefused)
		}
	})
}

func FuzzHello(f *testing.F) {
	for _, seed := range transporttest.Mutations(make([]byte, len(hello{}))) {
		f.Add(seed)
	}
	due := new(link.Link)
	y := &link.Layout{Peers: []*link.Peer{{Links: []*link.Link{due}}}}
	f.Fuzz(func(t *testing.T, data []byte) {
		var h hello
		copy(h[:], data)
		if l, err := h.decode(y); (err == nil) != (h == hello{}) || err == nil && l != due {
			t.Errorf("%x gave the error %v", h, err)
		}
	})
}

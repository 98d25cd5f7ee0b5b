package conformance

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/shunter-ep/shunter/internal/sys/mem"
)

const (
	// poison fills outputs before a call, and the guards on both sides of every buffer.
	poison     = 0xDB
	guardBytes = 256
)

// chunk is device memory with two images on the host: what it should hold, and
// what it was last seen to hold. Copies cover many buffers at once, since each
// is slow where processes take turns on a GPU.
type chunk struct {
	span          mem.Span
	want, got     []byte
	used, flushed int
}

func newChunk(span mem.Span) *chunk {
	return &chunk{span: span, want: make([]byte, span.Bytes), got: make([]byte, span.Bytes)}
}

// arena deals out buffers. After forget, the same sizes get the same addresses.
type arena []*chunk

// buffer is an input or an output. The nil buffer is one that is left out.
type buffer struct {
	name string
	mem.Span
	// want is what the buffer should hold. What is put there before the next flush
	// goes to the device; what is put there later is expected of a call.
	want []byte
	// rowBytes and wordBytes shape the report of a difference.
	rowBytes, wordBytes int
	// loose leaves the content unchecked, but not the guards.
	loose bool

	chunk *chunk
	// The buffer starts at offset at, between guards that reach from first to end.
	first, at, end int
}

func (b *buffer) span() mem.Span {
	if b == nil {
		return mem.Span{}
	}
	return b.Span
}

// view returns the wanted content of a buffer as values.
func view[T any](b *buffer) []T {
	if b == nil {
		return nil
	}
	return mem.Slice[T](mem.Of(b.want), len(b.want)/int(mem.SizeOf[T]()))
}

func fill[T any](s []T, value T) {
	if len(s) > 0 {
		s[0] = value
	}
	for n := 1; n < len(s); n *= 2 {
		copy(s[n:], s[:n])
	}
}

// take returns a poisoned buffer that starts skew bytes after a multiple of 256,
// or nil if there is no room.
func (a arena) take(size, skew int) *buffer {
	for _, c := range a {
		b := &buffer{chunk: c, first: c.used, at: c.used + guardBytes + skew}
		if b.end = mem.Align(b.at+size+guardBytes, 256); b.end > len(c.want) {
			continue
		}
		c.used = b.end
		fill(c.want[b.first:b.end], poison)
		b.Span, b.want = mem.Span{Addr: c.span.Addr.Add(int64(b.at)), Bytes: int64(size)}, c.want[b.at:][:size:size]
		return b
	}
	return nil
}

// request describes a buffer of rows, each with some words.
type request struct {
	name                   string
	rows, words, wordBytes int
	skew                   int
	shared                 bool
}

// alloc returns a poisoned buffer. An empty one is nil, so its address is null.
func (r *rank) alloc(q request) *buffer {
	size := q.rows * q.words * q.wordBytes
	if size == 0 {
		return nil
	}
	from := &r.private
	if q.shared {
		from = &r.shared
	}
	b := from.take(size, q.skew)
	if b == nil && q.shared {
		r.failf("the test's shared buffer has no room for %d bytes of %s", size, q.name)
	} else if b == nil {
		span, err := r.Alloc(int64(max(size+size/4+4*guardBytes, 128<<10<<min(len(*from), 7))))
		r.must(err)
		*from = append(*from, newChunk(span))
		b = from.take(size, q.skew)
	}
	b.name, b.rowBytes, b.wordBytes = q.name, q.words*q.wordBytes, q.wordBytes
	return b
}

// needShared is collective, and makes sure that the rank has a shared buffer.
func (r *rank) needShared() {
	if r.sharedBuffer != nil {
		return
	}
	var err error
	r.sharedBuffer, err = r.AllocShared(r.ctx, int64(sharedCalls*2*r.spec.callBytes()+4096*r.Rank()))
	r.must(err)
	r.shared = arena{newChunk(r.sharedBuffer.Span)}
}

// forget ends the life of all buffers.
func (r *rank) forget() {
	r.private.forget()
	r.shared.forget()
}

func (a arena) forget() {
	for _, c := range a {
		c.used, c.flushed = 0, 0
	}
}

// flush copies the buffers that are new to the device.
func (r *rank) flush() {
	for _, c := range slices.Concat(r.private, r.shared) {
		r.must(r.Write(c.span.Addr.Add(int64(c.flushed)), c.want[c.flushed:c.used]))
		c.flushed = c.used
	}
}

// overwrite changes every byte of a buffer, on the device too.
func (r *rank) overwrite(b *buffer) {
	if b != nil {
		fill(b.want, ^byte(poison))
		r.must(r.Write(b.Addr, b.want))
	}
}

// fetch reads buffers from the device.
func (r *rank) fetch(buffers []*buffer) {
	for _, c := range slices.Concat(r.private, r.shared) {
		first, end := len(c.want), 0
		for _, b := range buffers {
			if b != nil && b.chunk == c {
				first, end = min(first, b.first), max(end, b.end)
			}
		}
		if first < end {
			r.must(r.Read(c.got[first:end], c.span.Addr.Add(int64(first))))
		}
	}
}

// got returns what the last fetch found in a buffer.
func (b *buffer) got() []byte { return b.chunk.got[b.at:][:len(b.want)] }

// difference describes where a fetched buffer is not as it should be, and gives
// the row. It returns the empty string if there is no such place.
func (b *buffer) difference() (text string, row int) {
	if b == nil {
		return "", -1
	}
	if b.loose {
		copy(b.want, b.got())
	}
	want, got := b.chunk.want[b.first:b.end], b.chunk.got[b.first:b.end]
	if bytes.Equal(want, got) {
		return "", -1
	}
	var wrong []int
	for i := range want {
		if want[i] != got[i] {
			wrong = append(wrong, b.first+i-b.at)
		}
	}
	at, last := wrong[0], wrong[len(wrong)-1]
	where := fmt.Sprintf("%s (%d rows of %d bytes at %#x)", b.name, len(b.want)/b.rowBytes, b.rowBytes, b.Addr)
	if at < 0 || at >= len(b.want) {
		return fmt.Sprintf("%s: %d bytes differ, from offset %d, which is outside it, to %d; the first is now %#02x",
			where, len(wrong), at, last, b.chunk.got[b.at+at]), -1
	}
	word := at / b.wordBytes * b.wordBytes
	return fmt.Sprintf("%s, row %d, byte %d: wanted %s, got %s; %d bytes differ, the last in row %d at byte %d",
		where, at/b.rowBytes, at%b.rowBytes, b.show(b.want[word:]), b.show(b.got()[word:]),
		len(wrong), last/b.rowBytes, last%b.rowBytes), at / b.rowBytes
}

// show prints the first few words of data.
func (b *buffer) show(data []byte) string {
	var words []string
	data = data[:min(len(data), 4*b.wordBytes)]
	for word := range slices.Chunk(data, b.wordBytes) {
		word = slices.Clone(word)
		slices.Reverse(word)
		words = append(words, fmt.Sprintf("%x", word))
	}
	if bytes.Count(data, []byte{poison}) == len(data) {
		return fmt.Sprint(words, " (untouched)")
	}
	return fmt.Sprint(words)
}

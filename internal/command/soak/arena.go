package soak

import (
	"bytes"
	"fmt"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

const (
	// poison fills outputs before an iteration, and the guard before every buffer.
	poison     = 0xDB
	guardBytes = 128
)

// arena lays out an iteration's buffers in one piece of device memory, inputs first.
// So one copy brings them there and one brings the outputs back, which matters
// where processes take turns on a GPU.
type arena struct {
	*engine.Group
	span mem.Span
	// image is the host's copy of span. What is put there before upload goes to
	// the device, and what is put there later is expected of the iteration.
	image []byte
	// window takes the outputs, in pieces if they are larger.
	window  []byte
	used    int
	outputs []buffer
}

// buffer is an input or an output. The zero buffer is one that is left out.
type buffer struct {
	mem.Span
	name         string
	at, rowBytes int
	image        []byte
}

// view returns a buffer's image as values.
func view[T any](b buffer) []T {
	return mem.Slice[T](mem.Of(b.image), len(b.image)/int(mem.SizeOf[T]()))
}

func fill[T any](s []T, value T) {
	if len(s) > 0 {
		s[0] = value
	}
	// A short source stays in the cache.
	for n := 1; n < len(s); {
		n += copy(s[n:], s[:min(n, 16<<10)])
	}
}

// reset ends the life of all buffers, and puts the next ones in span.
func (a *arena) reset(span mem.Span) { a.span, a.used, a.outputs = span, 0, a.outputs[:0] }

// input returns a poisoned buffer. It must come before all outputs.
func (a *arena) input(rows, rowBytes int) buffer {
	size := rows * rowBytes
	if size == 0 {
		return buffer{}
	}
	at := a.used + guardBytes
	end := mem.Align(at+size, guardBytes)
	if int64(end+guardBytes) > a.span.Bytes {
		panic(fmt.Sprintf("soak: an iteration's buffers overflow their %d bytes", a.span.Bytes))
	}
	fill(a.image[a.used:end+guardBytes], poison)
	a.used = end
	return buffer{Span: mem.Span{Addr: a.span.Addr.Add(int64(at)), Bytes: int64(size)}, at: at, rowBytes: rowBytes, image: a.image[at:][:size:size]}
}

// output returns a poisoned buffer that verify checks.
func (a *arena) output(name string, rows, rowBytes int) buffer {
	b := a.input(rows, rowBytes)
	if b.name = name; b.Bytes > 0 {
		a.outputs = append(a.outputs, b)
	}
	return b
}

// checked returns the range of the outputs, with their guards.
func (a *arena) checked() (first, end int) {
	return a.outputs[0].at - guardBytes, a.used + guardBytes
}

// upload copies the inputs and the poison to the device.
func (a *arena) upload() error {
	first, end := a.checked()
	sent := min(end, first+len(a.window))
	err := a.Write(a.span.Addr, a.image[:sent])
	// The device spreads the poison of large outputs faster than the bus carries it.
	for sent < end && err == nil {
		n := min(sent-first, end-sent)
		err = a.Device().Copy(a.span.Addr.Add(int64(sent)), a.span.Addr.Add(int64(first)), int64(n))
		sent += n
	}
	return err
}

// verify describes the first byte of the outputs and their guards that differs
// from the image. It returns "" if none does.
func (a *arena) verify() (string, error) {
	for at, end := a.checked(); at < end; at += len(a.window) {
		got := a.window[:min(len(a.window), end-at)]
		if err := a.Read(got, a.span.Addr.Add(int64(at))); err != nil {
			return "", err
		}
		if want := a.image[at:][:len(got)]; !bytes.Equal(got, want) {
			i := 0
			for got[i] == want[i] {
				i++
			}
			return a.describe(at+i, got[i]), nil
		}
	}
	return "", nil
}

func (a *arena) describe(at int, got byte) string {
	b := a.outputs[0]
	for _, next := range a.outputs {
		if next.at-guardBytes/2 <= at {
			b = next
		}
	}
	offset := at - b.at
	if offset < 0 || offset >= len(b.image) {
		return fmt.Sprintf("%#02x was written outside %s, at offset %d of its %d bytes", got, b.name, offset, b.Bytes)
	}
	text := fmt.Sprintf("%s, row %d, byte %d: wanted %#02x, got %#02x", b.name, offset/b.rowBytes, offset%b.rowBytes, a.image[at], got)
	if got == poison {
		text += ", which it held before the iteration"
	}
	return text
}

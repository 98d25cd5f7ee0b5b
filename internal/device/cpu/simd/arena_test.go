package simd

import (
	"bytes"
	"os"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// failer is what testing.T and rapid.T have in common.
type failer interface {
	Helper()
	Fatalf(format string, args ...any)
	Cleanup(func())
}

func allSets(t testing.TB) []*Set {
	var all []*Set
	for _, name := range Available() {
		s, err := Select(name)
		if err != nil {
			t.Fatal(err)
		}
		all = append(all, s)
	}
	return all
}

func mapBytes(t failer, n int) []byte {
	b, err := unix.Mmap(-1, 0, n, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		t.Fatalf("map %d bytes: %v", n, err)
	}
	t.Cleanup(func() { _ = unix.Munmap(b) })
	return b
}

const guardByte = 0xA5

// guarded is a range of memory. Guard bytes fill the rest of its pages, and the
// pages on both sides of those fault on any access.
type guarded struct {
	addr     mem.Addr
	pages    []byte
	from, to int
}

// place is where a range lies in its pages: gap bytes from their start or end.
type place struct {
	gap   int
	atEnd bool
}

// drawPlace favours ranges that touch a faulting page.
func drawPlace(t *rapid.T, align int) place {
	gap := rapid.OneOf(rapid.Just(0), rapid.IntRange(0, 130)).Draw(t, "gap")
	return place{gap / align * align, rapid.Bool().Draw(t, "atEnd")}
}

func newGuarded(t failer, n int, at place) guarded {
	page := os.Getpagesize()
	inner := mem.Align(n+at.gap+1, page)
	all := mapBytes(t, inner+2*page)
	for _, fence := range [][]byte{all[:page], all[page+inner:]} {
		if err := unix.Mprotect(fence, unix.PROT_NONE); err != nil {
			t.Fatalf("protect a page: %v", err)
		}
	}
	g := guarded{pages: all[page : page+inner], from: at.gap}
	if at.atEnd {
		g.from = inner - at.gap - n
	}
	g.addr, g.to = mem.Of(g.pages).Add(int64(g.from)), g.from+n
	g.wipe()
	return g
}

func guardedCopy[T any](t failer, values []T, at place) guarded {
	g := newGuarded(t, len(mem.Bytes(values)), at)
	copy(g.bytes(), mem.Bytes(values))
	return g
}

func (g guarded) bytes() []byte { return g.pages[g.from:g.to] }

func (g guarded) wipe() { copy(g.pages, bytes.Repeat([]byte{guardByte}, len(g.pages))) }

// expect checks that g holds want and that its guard bytes are intact.
func expect[T any](t failer, what string, g guarded, want []T) {
	t.Helper()
	image := bytes.Repeat([]byte{guardByte}, len(g.pages))
	copy(image[g.from:g.to], mem.Bytes(want))
	if bytes.Equal(g.pages, image) {
		return
	}
	for i, b := range g.pages {
		if b != image[i] {
			t.Fatalf("%s: byte %d of %d is %#02x, want %#02x", what, i-g.from, g.to-g.from, b, image[i])
		}
	}
}

package mem

import (
	"runtime"
	"slices"
	"testing"
)

func TestAddressesReachTheSameMemory(t *testing.T) {
	words := make([]uint32, 4)
	var pinner runtime.Pinner
	pinner.Pin(&words[0])
	defer pinner.Unpin()
	p := PtrTo(words)
	*p.At(0) = 1
	*p.Add(2).At(-1) = 2
	*At[uint32](Of(words).Add(8)) = 3
	copy(Bytes(p.Add(3).Slice(1)), BytesOf(new(uint32(4))))
	if want := []uint32{1, 2, 3, 4}; !slices.Equal(words, want) || !slices.Equal(Slice[uint32](Of(words), 4), want) {
		t.Errorf("wanted %v, got %v", want, words)
	}
}

func TestNothingLiesAtTheNullAddress(t *testing.T) {
	if Of([]int32{}) != 0 || Slice[int32](0, 0) != nil || len(Bytes[int32](nil)) != 0 {
		t.Error("an empty slice and the null address must stand for each other")
	}
}

func TestOffsetsHave64Bits(t *testing.T) {
	if got := Ptr[int64](8).Add(1 << 30); got != 8+1<<33 {
		t.Errorf("got %#x", got)
	}
}

func TestSpans(t *testing.T) {
	outer := Span{100, 10}
	for _, test := range []struct {
		inner           Span
		holds, overlaps bool
	}{
		{Span{100, 10}, true, true},
		{Span{109, 1}, true, true},
		{Span{109, 2}, false, true},
		{Span{99, 2}, false, true},
		{Span{110, 1}, false, false},
		{Span{90, 10}, false, false},
		{Span{105, 0}, true, false},
	} {
		if outer.Holds(test.inner) != test.holds || outer.Overlaps(test.inner) != test.overlaps || test.inner.Overlaps(outer) != test.overlaps {
			t.Errorf("%v against %+v", outer, test)
		}
	}
}

func TestArenaAlignsEachArray(t *testing.T) {
	a := Arena{Base: 1024}
	got := []Addr{Addr(Take[byte](&a, 1)), Addr(Take[int64](&a, 9)), Addr(Take[int32](&a, 0)), Addr(Take[int32](&a, 16))}
	if want := []Addr{1024, 1088, 1216, 1216}; !slices.Equal(got, want) || a.Used != 256 {
		t.Errorf("wanted %v in 256 bytes, got %v in %d", want, got, a.Used)
	}
}

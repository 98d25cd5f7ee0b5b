package mem

import "unsafe"

// Ptr is the address of an array of T, on the host or on a GPU. Kernels see it
// as a T*. Only a host address may be dereferenced in Go.
type Ptr[T any] Addr

// At returns element i.
func (p Ptr[T]) At(i int) *T {
	var v T
	return (*T)(unsafe.Add(Addr(p).Pointer(), i*int(unsafe.Sizeof(v))))
}

// Slice returns the first n elements.
func (p Ptr[T]) Slice(n int) []T { return Slice[T](Addr(p), n) }

// Add returns the address of element i.
func (p Ptr[T]) Add(i int) Ptr[T] { return p + Ptr[T](int64(i)*SizeOf[T]()) }

// Span is a range of addresses. The zero Span stands for an absent buffer.
type Span struct {
	Addr  Addr
	Bytes int64
}

// Holds reports whether all of inner lies in s.
func (s Span) Holds(inner Span) bool {
	return inner.Addr >= s.Addr && inner.Addr.Add(inner.Bytes) <= s.Addr.Add(s.Bytes)
}

// Overlaps reports whether s and other have a byte in common.
func (s Span) Overlaps(other Span) bool {
	return s.Bytes > 0 && other.Bytes > 0 &&
		s.Addr < other.Addr.Add(other.Bytes) && other.Addr < s.Addr.Add(s.Bytes)
}

// BytesOf returns the memory of *v, which must hold no pointers, as bytes.
func BytesOf[T any](v *T) []byte { return Bytes(unsafe.Slice(v, 1)) }

// Arena deals out consecutive arrays from Base. With a null Base it only
// measures them.
type Arena struct {
	Base Addr
	Used int64
}

// Take returns the arena's next n elements, at a multiple of 64 bytes.
func Take[T any](a *Arena, n int) Ptr[T] {
	p := Ptr[T](a.Base.Add(a.Used))
	a.Used += Align(int64(n)*SizeOf[T](), 64)
	return p
}

// PtrTo returns the address of the elements of s, under the conditions of Of.
func PtrTo[T any](s []T) Ptr[T] { return Ptr[T](Of(s)) }

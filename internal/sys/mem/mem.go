// Package mem turns addresses into Go values. Rows live in memory that the Go
// runtime does not manage, on a GPU or in a mapping, so the rest of the project
// names them by number and leaves the unsafe conversions to this package.
package mem

import (
	"runtime"
	"unsafe"
)

// Addr is an address on the host or on a GPU. Zero is the null address.
type Addr uint64

// Add returns the address that lies bytes after a.
func (a Addr) Add(bytes int64) Addr { return a + Addr(bytes) }

// Pointer returns a as a pointer. The address must be a host address whose
// memory neither moves nor goes away while the pointer is in use.
func (a Addr) Pointer() unsafe.Pointer {
	return *(*unsafe.Pointer)(unsafe.Pointer(&a))
}

// At returns the T that is stored at the host address a.
func At[T any](a Addr) *T { return (*T)(a.Pointer()) }

// Slice returns the n values of type T that start at the host address a.
func Slice[T any](a Addr, n int) []T {
	if n == 0 {
		return nil
	}
	return unsafe.Slice(At[T](a), n)
}

// Of returns the address of the first element of s, or zero if s is empty. A
// stack can move, so s must be mapped or on the Go heap, and the caller must
// keep it alive for as long as it uses the address.
func Of[T any](s []T) Addr {
	if len(s) == 0 {
		return 0
	}
	return Addr(uintptr(unsafe.Pointer(&s[0])))
}

// Bytes returns the memory of s, which must hold no pointers, as bytes.
func Bytes[T any](s []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(s))), len(s)*int(SizeOf[T]()))
}

// SizeOf returns the size of a T in bytes.
func SizeOf[T any]() int64 {
	var v T
	return int64(unsafe.Sizeof(v))
}

// Align rounds n up to a multiple of to.
func Align[N ~int | ~int32 | ~int64](n, to N) N { return (n + to - 1) / to * to }

// AddrOf returns the address of *v, under the conditions of Of.
func AddrOf[T any](v *T) Addr { return Addr(uintptr(unsafe.Pointer(v))) }

// Pinned calls f with the address of the elements of s, which stay where they
// are until it returns. It does nothing if there are none.
func Pinned[T any](s []T, f func(Addr) error) error {
	if len(s) == 0 {
		return nil
	}
	// Pinning also keeps s off the stack, which can move.
	var pinner runtime.Pinner
	pinner.Pin(&s[0])
	defer pinner.Unpin()
	return f(Of(s))
}

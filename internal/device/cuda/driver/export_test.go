package driver

import "unsafe"

// HasCurrentContext reports whether a context is current on the calling thread, which must be locked.
func HasCurrentContext() (bool, error) {
	var current uintptr
	err := cuCtxGetCurrent.call(uintptr(unsafe.Pointer(&current)))
	return current != 0, err
}

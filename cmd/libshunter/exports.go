package main

// #include <stdint.h>
import "C"

import (
	"unsafe"

	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// Callers reach these through fork.c, as shunterCall, shunterBegin and so on.

func wordsAt(block *C.int64_t) mem.Ptr[int64] { return mem.Ptr[int64](uintptr(unsafe.Pointer(block))) }

// goCall makes a call on the calling thread, and returns its status.
//
//export goCall
func goCall(block *C.int64_t) C.int64_t { return C.int64_t(callHere(wordsAt(block))) }

// goBegin is goCall for the one thread that handles signals. It may
// return statusPending, and must then be followed by goResume until that
// returns another status, or by goAbandon.
//
//export goBegin
func goBegin(block *C.int64_t) C.int64_t { return C.int64_t(errands().begin(wordsAt(block))) }

//export goResume
func goResume() C.int64_t { return C.int64_t(errands().resume()) }

//export goAbandon
func goAbandon() { errands().abandon() }

// goControl answers a request with text that must go to shunterFree.
//
//export goControl
func goControl(request *C.char) *C.char {
	return C.CString(string(control([]byte(C.GoString(request)))))
}

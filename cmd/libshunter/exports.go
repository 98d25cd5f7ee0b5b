package main

// #include <stdint.h>
import "C"

import (
	"unsafe"

	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// Callers reach these functions through fork.c, under the names shunterCall, shunterBegin and so on.

func wordsAt(block *C.int64_t) mem.Ptr[int64] { return mem.Ptr[int64](uintptr(unsafe.Pointer(block))) }

// goCall makes a call on the calling thread, and returns its status.
//
//export goCall
func goCall(block *C.int64_t) C.int64_t { return C.int64_t(callDirectly(wordsAt(block))) }

// goBegin makes a call for the one thread that handles signals. If it returns
// statusPending, the caller must call goResume until that returns another status,
// or else call goAbandon.
//
//export goBegin
func goBegin(block *C.int64_t) C.int64_t { return C.int64_t(mainThreadCall().begin(wordsAt(block))) }

//export goResume
func goResume() C.int64_t { return C.int64_t(mainThreadCall().resume()) }

//export goAbandon
func goAbandon() { mainThreadCall().abandon() }

// goControl answers a request with text that the caller must pass to shunterFree.
//
//export goControl
func goControl(request *C.char) *C.char {
	return C.CString(string(control([]byte(C.GoString(request)))))
}

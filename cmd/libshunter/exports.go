package main

// #include <stdint.h>
// #include <stdlib.h>
import "C"

import (
	"unsafe"

	"github.com/shunter-ep/shunter/internal/mem"
)

func wordsAt(block *C.int64_t) mem.Ptr[int64] { return mem.Ptr[int64](uintptr(unsafe.Pointer(block))) }

// shunterCall makes a call on the calling thread, and returns its status.
//
//export shunterCall
func shunterCall(block *C.int64_t) C.int64_t { return C.int64_t(callHere(wordsAt(block))) }

// shunterBegin is shunterCall for the one thread that handles signals. It may
// return statusPending, and must then be followed by shunterResume until that
// returns another status, or by shunterAbandon.
//
//export shunterBegin
func shunterBegin(block *C.int64_t) C.int64_t { return C.int64_t(errands().begin(wordsAt(block))) }

//export shunterResume
func shunterResume() C.int64_t { return C.int64_t(errands().resume()) }

//export shunterAbandon
func shunterAbandon() { errands().abandon() }

// shunterControl answers a request with text that must go to shunterFree.
//
//export shunterControl
func shunterControl(request *C.char) *C.char {
	return C.CString(string(control([]byte(C.GoString(request)))))
}

//export shunterFree
func shunterFree(text *C.char) { C.free(unsafe.Pointer(text)) }

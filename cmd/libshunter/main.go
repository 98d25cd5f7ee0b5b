// Libshunter is the engine as a shared library, for the Python package. Build it
// with -buildmode=c-shared. Its interface is private to the wheel that holds it.
//
// The interface has two parts. Rare requests, such as joining a group, are JSON, and
// the function control answers them. Any other call passes a block of 64-bit words,
// one for each number in the type arguments. The engine's structures are therefore
// defined in Go alone, and a call crosses from Python into Go once.
//
// Only groups and failures outlive a call. A plan is stored in the caller's memory,
// and each call describes it anew.
//
// Run as a program, libshunter writes the Python module that declares its fields and
// constants to the file that its argument names.
package main

import (
	"log"
	"os"
)

//go:generate go run . ../../python/shunter/_abi.py

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: libshunter FILE")
	}
	if err := os.WriteFile(os.Args[1], pythonModule(), 0o644); err != nil {
		log.Fatal(err)
	}
}

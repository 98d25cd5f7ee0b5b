// Libshunter is the engine as a shared library, for the Python package. Build it
// with -buildmode=c-shared. Its interface is private to the wheel that holds it.
//
// Rare requests, such as joining a group, are JSON: see control. Calls that move
// rows are forms. The caller defines a form once, by naming an operation and the
// fields of arguments that it means to set. It then makes the call with a block
// of 64-bit words: the form's number, and a value for each of those fields. So
// the engine's structures are defined in Go alone, and a call costs one crossing.
//
// No Go value outlives a call, apart from groups and forms. A plan lives in the
// caller's memory and is described anew in each call.
package main

func main() {}

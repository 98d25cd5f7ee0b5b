// Command _gen writes the amd64 assembly of package simd and its Go stubs. It is
// a module of its own, so that users of Shunter do not inherit avo. Run it with
// "go generate" in the parent directory.
package main

import (
	. "github.com/mmcloughlin/avo/build"
)

func main() {
	TEXT("storeFence", NOSPLIT, "func()")
	Doc("storeFence orders earlier streaming stores before later stores.")
	SFENCE()
	RET()

	for _, set := range []isa{{name: "AVX2", bytes: 32}, {name: "AVX512", bytes: 64}} {
		genCopy(set)
		genSum(set, bf16)
		genSum(set, fp16)
		genSum(set, fp32)
		genCast(set)
	}
	Generate()
}

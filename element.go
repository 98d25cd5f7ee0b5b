package shunter

import (
	"fmt"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// Element is the type of the values in a row.
type Element int

// The types of row that a combine sums.
const (
	// ElementBF16 is bfloat16, as in the type BF16.
	ElementBF16 Element = iota
	// ElementFP16 is IEEE 754's binary16.
	ElementFP16
	// ElementFP32 is float32.
	ElementFP32
)

var elements = [...]layout.Element{layout.ElementBF16, layout.ElementFP16, layout.ElementFP32}

// element returns the engine's name for the type of an argument.
func (c *call) element(e Element) layout.Element {
	if e < 0 || int(e) >= len(elements) {
		c.refuse(fmt.Errorf("%d is not an Element", e))
		return 0
	}
	return elements[e]
}

package layout

// Element is the type of a row's values, or of its scales. A dispatch only moves
// bytes, so it takes any number, which the ranks then compare.
type Element uint8

// The types that have names. A combine sums the first three.
const (
	ElementBF16 Element = iota
	ElementFP16
	ElementFP32
	// ElementFP8 is e4m3fn.
	ElementFP8
	ElementInt32
	ElementUint8
)

// Bytes returns the size of one value of a type that a combine sums.
func (e Element) Bytes() int64 {
	if e == ElementFP32 {
		return 4
	}
	return 2
}

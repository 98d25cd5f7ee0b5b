package layout

// Cast is a conversion that a dispatch applies to BF16 rows as it sends them.
type Cast uint8

// The casts. Formats says what each one gives.
const (
	CastNone Cast = iota
	CastPlain
	CastPowerOfTwo
	CastUE8M0
	CastMXFP8
	CastNVFP4
)

// Formats has the format of the rows that each cast gives. Everything else about a cast follows from it.
var Formats = [...]struct {
	Name string
	Format
}{
	CastNone:       {"BF16", Format{Bits: 16}},
	CastPlain:      {"FP8 with plain scales", Format{Bits: 8, BlockShift: 7, Scale: ScaleFP32}},
	CastPowerOfTwo: {"FP8 with power-of-two scales", Format{Bits: 8, BlockShift: 7, Scale: ScalePowerOfTwo}},
	CastUE8M0:      {"FP8 with UE8M0 scales", Format{Bits: 8, BlockShift: 7, Scale: ScaleUE8M0}},
	CastMXFP8:      {"MXFP8", Format{Bits: 8, BlockShift: 5, Scale: ScaleUE8M0}},
	CastNVFP4:      {"NVFP4", Format{Bits: 4, BlockShift: 4, Scale: ScaleE4M3}},
}

// Format describes a row whose values are cut into blocks, each of which has a scale.
type Format struct {
	// Bits is 8 for values of E4M3, or 4 for values of E2M1, of which a byte has the first in its low half.
	Bits uint8
	// A block has 1 << BlockShift values, from 16 to 128. A row's last block may be short.
	BlockShift uint8
	Scale      ScaleType
	_          uint8
}

// ScaleType says how a block's scale follows from a, its largest magnitude apart from NaNs, and from m, the
// largest value of the format. All arithmetic is in FP32. Each value is multiplied by the block's factor,
// and then rounded to nearest even, with saturation. A NaN becomes 0x7F in E4M3, and 6 in E2M1.
type ScaleType uint8

// The types of scale. Those from ScaleUE8M0 on take a byte. Four of them make a word, with zeros after a row's last.
const (
	// ScaleFP32 is s = max(a, 1e-4) * (1/m). The factor is m / max(a, 1e-4).
	ScaleFP32 ScaleType = iota
	// ScalePowerOfTwo rounds that up to a power of two. The factor is 1 / s.
	ScalePowerOfTwo
	// ScaleUE8M0 is the exponent byte of that power.
	ScaleUE8M0
	// ScaleE4M3 is s = g * (a * (1/m)), rounded to E4M3, where g is the call's global scale. The
	// factor is g / s, or 0 if s is.
	ScaleE4M3
)

// Block returns the number of values that share a scale.
func (f Format) Block() int { return 1 << f.BlockShift }

// Blocks returns the scales of a row of that many values.
func (f Format) Blocks(hidden int) int { return (hidden + f.Block() - 1) >> f.BlockShift }

// RowBytes returns the size of that many values.
func (f Format) RowBytes(hidden int) int { return (hidden*int(f.Bits) + 7) / 8 }

// ScaleBytes returns the size of one scale.
func (f Format) ScaleBytes() int {
	if f.Scale >= ScaleUE8M0 {
		return 1
	}
	return 4
}

// ScaleWords returns the words that the scales of such a row take.
func (f Format) ScaleWords(hidden int) int { return (f.Blocks(hidden)*f.ScaleBytes() + 3) / 4 }

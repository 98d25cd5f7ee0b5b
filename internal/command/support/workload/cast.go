package workload

import (
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/verify/reference"
)

// GlobalScale suits a cast of Rows to NVFP4. It is no power of two, so that the order of roundings shows.
const GlobalScale float32 = 37.3

var scalings = [...]reference.Scaling{
	layout.CastPlain: reference.Plain, layout.CastPowerOfTwo: reference.PowerOfTwo, layout.CastUE8M0: reference.UE8M0, layout.CastMXFP8: reference.MX,
}

// Cast appends what the reference gives for one of the engine's casts to data and scales.
func Cast(data []byte, scales []uint32, row []uint16, cast layout.Cast, global float32) ([]byte, []uint32) {
	if cast == layout.CastNVFP4 {
		return reference.CastNVFP4(data, scales, row, global)
	}
	return reference.Cast(data, scales, row, scalings[cast])
}

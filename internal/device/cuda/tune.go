package cuda

import (
	"os"
	"strconv"
)

var tune = struct {
	pdl, fuse bool
	small     int64
	forks     int32
	turns     int
}{knob("PDL", 1) != 0, knob("FUSE", 1) != 0, int64(knob("SMALL", 256<<10)), int32(knob("FORKS", 2)), knob("TURNS", 8)}

func knob(name string, otherwise int) int {
	if n, err := strconv.Atoi(os.Getenv("TUNE_" + name)); err == nil {
		return n
	}
	return otherwise
}

package shm

import (
	"math"

	"golang.org/x/sys/unix"
)

// Available returns how many bytes of memory can still be allocated, or
// math.MaxInt64 if the system does not say.
func Available() int64 {
	total, err := unix.SysctlUint64("hw.memsize")
	if err != nil {
		return math.MaxInt64
	}
	percentFree, err := unix.SysctlUint32("kern.memorystatus_level")
	if err != nil || percentFree == 0 {
		return int64(total)
	}
	return int64(total / 100 * uint64(percentFree))
}

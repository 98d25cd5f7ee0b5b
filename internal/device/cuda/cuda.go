package cuda

import (
	"errors"

	"github.com/shunter-ep/shunter/internal/device"
)

var ErrNoGPU = errors.New("no GPU")

type Options struct {
	Kernels string
	Ordinal *int
	Turn    int
	Crowded bool
}

func Open(Options) (device.Device, error) { return nil, ErrNoGPU }
func CheckQueues(int) error               { return nil }

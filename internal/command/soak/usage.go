package soak

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"strings"

	"github.com/shunter-ep/shunter/internal/command/support/cli"
	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
)

// usage is what a process holds. A figure that the system does not give is 0.
type usage struct {
	// GoBytes are live in Go's heap. PrivateBytes are resident and not shared.
	GoBytes      int64 `json:"go_bytes"`
	PrivateBytes int64 `json:"private_bytes"`
	Descriptors  int64 `json:"descriptors"`
	Goroutines   int64 `json:"goroutines"`
	// GPUPoolBytes are in use in the process's pools, from which all of a rank's own memory
	// comes. GPUMappedBytes are the heaps and shared buffers that it maps, its peers' too.
	GPUPoolBytes   int64 `json:"gpu_pool_bytes"`
	GPUMappedBytes int64 `json:"gpu_mapped_bytes"`
	// GPUTotalBytes are in use on its GPUs, by any process. So they prove no leak.
	GPUTotalBytes int64 `json:"gpu_total_bytes"`
}

// measure must run while the ranks of the process, which use those GPUs, are between iterations.
func measure(gpus []int) (usage, error) {
	debug.FreeOSMemory()
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	u := usage{GoBytes: int64(stats.HeapAlloc), Goroutines: int64(runtime.NumGoroutine())}
	if directory, err := os.Open("/dev/fd"); err == nil {
		names, _ := directory.Readdirnames(0)
		u.Descriptors, _ = int64(len(names)), directory.Close()
	}
	if text, err := os.ReadFile("/proc/self/statm"); err == nil {
		var size, resident, shared int64
		_, _ = fmt.Sscan(string(text), &size, &resident, &shared)
		u.PrivateBytes = (resident - shared) * int64(os.Getpagesize())
	}
	u.GPUMappedBytes = driver.MappedBytes()
	for _, ordinal := range gpus {
		if err := u.addGPU(ordinal); err != nil {
			return u, fmt.Errorf("cannot measure the memory of GPU %d: %w", ordinal, err)
		}
	}
	return u, nil
}

func (u *usage) addGPU(ordinal int) (err error) {
	gpu, err := driver.GetDevice(ordinal)
	if err != nil {
		return err
	}
	c, err := driver.Open(gpu)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, c.Close()) }()
	if err := c.Enter(); err != nil {
		return err
	}
	defer c.Leave()
	pool, poolErr := c.PoolBytes()
	free, total, err := c.MemGetInfo()
	u.GPUPoolBytes, u.GPUTotalBytes = u.GPUPoolBytes+pool, u.GPUTotalBytes+total-free
	return errors.Join(poolErr, err)
}

// with applies f to each figure of u and the same one of v.
func (u usage) with(v usage, f func(a, b int64) int64) usage {
	return usage{
		f(u.GoBytes, v.GoBytes), f(u.PrivateBytes, v.PrivateBytes), f(u.Descriptors, v.Descriptors), f(u.Goroutines, v.Goroutines),
		f(u.GPUPoolBytes, v.GPUPoolBytes), f(u.GPUMappedBytes, v.GPUMappedBytes), f(u.GPUTotalBytes, v.GPUTotalBytes),
	}
}

func (u usage) minus(v usage) usage {
	return u.with(v, func(a, b int64) int64 { return a - b })
}

func (u usage) atLeast(v usage) usage {
	return u.with(v, func(a, b int64) int64 { return max(a, b) })
}

// slack returns the growth that is not a leak, in a process with that many ranks.
// The live plans differ in size, queues find their length, and a goroutine may be
// about to end. A recovery may size the tables on a GPU anew.
func (j *job) slack(ranks int) usage {
	n := int64(ranks)
	plans := 2 * livePlans * 12 * int64(len(j.Nodes)) * int64(j.Tokens*mostTopK)
	if j.hasFull() {
		plans += 2 * livePlans * 12 * int64(len(j.Nodes)) * int64(fullShape.tokens*fullTopK)
	}
	goBytes := 4<<20 + n<<18 + plans
	return usage{GoBytes: goBytes, PrivateBytes: 128<<20 + n<<22 + goBytes, Descriptors: 2, Goroutines: 4 + n, GPUPoolBytes: n << 18}
}

// beyond describes the growth that exceeds the slack, or returns "".
func (u usage) beyond(slack usage) string {
	var parts []string
	if u.GoBytes > slack.GoBytes {
		parts = append(parts, cli.Size(float64(u.GoBytes))+" of Go's heap")
	}
	if u.PrivateBytes > slack.PrivateBytes {
		parts = append(parts, cli.Size(float64(u.PrivateBytes))+" of memory")
	}
	if u.Descriptors > slack.Descriptors {
		parts = append(parts, fmt.Sprint(u.Descriptors, " descriptors"))
	}
	if u.Goroutines > slack.Goroutines {
		parts = append(parts, fmt.Sprint(u.Goroutines, " goroutines"))
	}
	if u.GPUPoolBytes > slack.GPUPoolBytes {
		parts = append(parts, cli.Size(float64(u.GPUPoolBytes))+" of the GPU's pool")
	}
	if u.GPUMappedBytes > slack.GPUMappedBytes {
		parts = append(parts, cli.Size(float64(u.GPUMappedBytes))+" of mapped GPU memory")
	}
	return strings.Join(parts, ", ")
}

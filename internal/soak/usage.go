package soak

import (
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"strings"

	"github.com/shunter-ep/shunter/internal/cli"
)

// usage is what a process holds. A figure that the system does not give is 0.
type usage struct {
	// GoBytes are live in Go's heap. PrivateBytes are resident and not shared.
	GoBytes      int64 `json:"go_bytes"`
	PrivateBytes int64 `json:"private_bytes"`
	Descriptors  int64 `json:"descriptors"`
	Goroutines   int64 `json:"goroutines"`
}

// measure must run while the ranks of the process are between rounds.
func measure() usage {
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
	return u
}

func (u usage) minus(v usage) usage {
	return usage{u.GoBytes - v.GoBytes, u.PrivateBytes - v.PrivateBytes, u.Descriptors - v.Descriptors, u.Goroutines - v.Goroutines}
}

func (u usage) atLeast(v usage) usage {
	return usage{max(u.GoBytes, v.GoBytes), max(u.PrivateBytes, v.PrivateBytes), max(u.Descriptors, v.Descriptors), max(u.Goroutines, v.Goroutines)}
}

// slack returns the growth that is not a leak, in a process with that many ranks.
// The live plans differ in size, queues find their length, and a goroutine may be
// about to end.
func (j *job) slack(ranks int) usage {
	n := int64(ranks)
	plans := 2 * livePlans * 12 * int64(len(j.Nodes)) * int64(j.Tokens*mostTopK)
	if j.hasFull() {
		plans += 2 * livePlans * 12 * int64(len(j.Nodes)) * int64(fullShape.tokens*fullTopK)
	}
	goBytes := 4<<20 + n<<18 + plans
	return usage{GoBytes: goBytes, PrivateBytes: 128<<20 + n<<22 + goBytes, Descriptors: 2, Goroutines: 4 + n}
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
	return strings.Join(parts, ", ")
}

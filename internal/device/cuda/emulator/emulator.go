// Package emulator builds, for tests, a stand-in for the CUDA driver that runs
// the kernels' real source on the CPU. It needs Linux and g++ 11 or later.
//
// Each stream is a thread, so kernels on different streams can wait for each
// other. A kernel's blocks run one after another in random order, so they must
// not. A block's threads are fibers, which switch only in collectives, barrier
// waits and ptx::pause. The PTX that is loaded chooses the Ampere or the Hopper
// build and gives each kernel's limits; its instructions are not run.
//
// The emulator is stricter than a GPU. These fail the launch and every later
// call on its context, with the kernel, the thread and mostly the line:
//
//   - a deadlock, or a collective that diverges or has a partial mask;
//   - a misaligned access, an index outside an array, or an access to a guard page;
//   - a bulk copy, load16 or signal outside the memory that the GPU can access;
//   - a bulk copy that nobody waits for, or whose source changes before the wait;
//   - a dependent launch that never awaits its predecessor.
//
// Shared memory, and the first 16 MiB of each allocation, start as bytes of 0xA5.
// Bulk copies land only at their wait. Calls without a context, and calls that
// a capture forbids, are refused.
//
// It cannot show a missing fence, a weak memory order, a plain access to host
// memory, a shortage of registers or hardware queues, or anything about speed.
//
// These variables, each with the prefix SHUNTER_EMULATOR_, shape the machine:
//
//   - GPUS is the number of GPUs, 1 unless set.
//   - VERSION is the driver's version, 12040 unless set.
//   - PEERS says how the GPUs of a host are joined. Unset is NVLink, "pcie" is peer access
//     without NVLink, and "0" is no peer access. With "hidden" the driver reports peer access
//     but maps nothing, as for a GPU of another container. With "lossy" it maps the memory of
//     other processes' GPUs but writes to it vanish, as behind an IOMMU.
//   - MOST_PEERS limits the GPUs whose memory one GPU can map at a time.
//   - HOST is the number of the host, which gives its GPUs UUIDs of their own.
//   - CLIQUE, if not 0, is the NVLink domain of the host. Fabric handles work within one.
//   - IMEX breaks fabric handles. "0" is a process without a channel, "stopped" imports nothing
//     from other hosts, and "gpu" imports their GPU memory but not their host memory.
//
// The library also answers as NVML, but only in the children of the process that installs it.
package emulator

import (
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"github.com/ebitengine/purego"
)

// DeviceName is the name of every emulated GPU.
const DeviceName = "Shunter emulator"

// Install makes the library that Build returned serve as the driver of this
// process and of the children that inherit its environment. It must come before
// driver.Load.
func Install(library string) error {
	// The loader answers a later request for libcuda.so.1 with the one it has.
	if _, err := purego.Dlopen(library, purego.RTLD_NOW|purego.RTLD_LOCAL); err != nil {
		return fmt.Errorf("load the emulator: %w", err)
	}
	search := filepath.Dir(library)
	if rest := os.Getenv("LD_LIBRARY_PATH"); rest != "" {
		search += ":" + rest
	}
	return os.Setenv("LD_LIBRARY_PATH", search)
}

// Provide builds and installs the emulator, unless the machine has a GPU. Later
// calls return what the first did.
var Provide = sync.OnceValue(func() error {
	if _, err := os.Stat("/dev/nvidiactl"); err == nil {
		return nil
	}
	library, err := Build()
	if err != nil {
		return err
	}
	return Install(library)
})

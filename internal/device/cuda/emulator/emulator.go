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
// Three variables, read when the driver starts, shape the machine:
// SHUNTER_EMULATOR_GPUS (1 unless set), SHUNTER_EMULATOR_PEERS (0 denies peer
// access) and SHUNTER_EMULATOR_VERSION (the driver's, 12040 unless set).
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

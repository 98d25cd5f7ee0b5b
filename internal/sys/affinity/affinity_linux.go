package affinity

import (
	"runtime"

	"golang.org/x/sys/unix"
)

// Bind keeps the calling goroutine on those of the cores that its thread may use, until
// it calls unbind. Bind does nothing if that would leave no core or take none away, so
// it never widens what a launcher has allowed. A refusal costs only speed.
func Bind(cores []int) (unbind func()) {
	var allowed, near unix.CPUSet
	runtime.LockOSThread()
	if unix.SchedGetaffinity(0, &allowed) == nil {
		for _, core := range cores {
			if allowed.IsSet(core) {
				near.Set(core)
			}
		}
	}
	if near.Count() == 0 || near == allowed || unix.SchedSetaffinity(0, &near) != nil {
		runtime.UnlockOSThread()
		return func() {}
	}
	return func() {
		// A thread that cannot be restored stays locked, so no other goroutine gets it.
		if unix.SchedSetaffinity(0, &allowed) == nil {
			runtime.UnlockOSThread()
		}
	}
}

// Allowed returns the cores on which the calling thread may run.
func Allowed() (cores []int) {
	var allowed unix.CPUSet
	_ = unix.SchedGetaffinity(0, &allowed) // After a failure the set is empty.
	for core := 0; len(cores) < allowed.Count(); core++ {
		if allowed.IsSet(core) {
			cores = append(cores, core)
		}
	}
	return cores
}

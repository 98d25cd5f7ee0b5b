package proxy

import "runtime"

// yield offers the core to other goroutines.
func yield() { runtime.Gosched() }

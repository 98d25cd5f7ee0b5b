// Package poller lets one goroutine ask which of many descriptors are ready, and
// sleep until one is, with a timeout finer than a millisecond on Linux.
//
// A descriptor is reported for as long as it is ready. Only Wake may be called
// from other goroutines.
package poller

// Ready describes a descriptor that needs attention. An error or a hang-up makes
// it both readable and writable.
type Ready struct {
	ID                 int
	Readable, Writable bool
}

// batch is the most descriptors that one call of Poll reports.
const batch = 64

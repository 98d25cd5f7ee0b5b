// Package poller lets one goroutine ask which of many descriptors are ready, and
// sleep until one is, with a timeout finer than a millisecond on Linux.
//
// A descriptor is reported for as long as it is ready, which includes an error
// or a hang-up. Only Wake may be called from other goroutines.
package poller

// batch is the most descriptors that one call of Poll reports.
const batch = 64

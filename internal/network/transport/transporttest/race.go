//go:build race

package transporttest

// lossyPools says that sync.Pool drops objects on purpose, as it does under the
// race detector. Calls into C draw on a pool, so they then allocate.
const lossyPools = true

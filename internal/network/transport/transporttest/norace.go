//go:build !race

package transporttest

const lossyPools = false

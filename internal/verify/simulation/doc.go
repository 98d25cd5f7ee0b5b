// Package simulation plays whole groups on one goroutine, with a seeded scheduler
// and clock. It holds only tests.
//
// The steps, signals and waits, the CPU device, the proxy's machine, the monitor, the
// diagnosis and the clock that leaves out pauses are the real ones. The simulation
// supplies what lies around them: memory, the order of calls, the network and the gossip.
//
// Histories of recoveries play the real change of members and the real commit, from
// package membership, without rounds. Their files are job_test.go, peer_test.go and
// epoch_test.go.
//
// One seed gives one history. To see it event by event:
//
//	go test ./internal/verify/simulation -run TestHistories -v -seed N
//	go test ./internal/verify/simulation -run TestRecoveryHistories -v -seed N
package simulation

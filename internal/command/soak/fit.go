package soak

import (
	"fmt"

	"github.com/shunter-ep/shunter/internal/command/support/cli"
	"github.com/shunter-ep/shunter/internal/command/support/spawn"
	"github.com/shunter-ep/shunter/internal/device"
)

// fullShape is DeepSeek-V3's shape in training. Tests make it smaller.
var fullShape = struct{ tokens, hidden int }{4096, 7168}

const (
	fullExperts, fullTopK          = 256, 8
	fullGroups, fullGroupsPerToken = 8, 4
	// leastHeapBytes stands for a heap that set-up is to raise to its minimum.
	leastHeapBytes = 32 << 20
)

// smallBytes returns the memory in which a rank keeps the buffers of an ordinary
// iteration. An iteration that would need more gets shorter rows.
func (j *job) smallBytes() int { return 40*j.Tokens*j.Hidden + 2<<20 + len(j.Nodes)<<13 }

// fullBytes is smallBytes for an iteration of the full shape. Each value takes 4 bytes
// on every rank that it reaches, and a rank may get a fifth more than the mean.
func (j *job) fullBytes() int {
	return fullShape.tokens*fullShape.hidden*(5*min(len(j.Nodes), fullTopK)+8) + 2<<20 + len(j.Nodes)<<13
}

func (j *job) hasFull() bool { return j.FullEvery > 0 && j.FullEvery <= j.Iterations }

// privateBytes returns the size of a rank's ordinary memory.
func (j *job) privateBytes() int {
	if j.hasFull() {
		return max(j.smallBytes(), j.fullBytes())
	}
	return j.smallBytes()
}

func (j *job) mostTokens() int {
	if j.hasFull() {
		return max(j.Tokens, fullShape.tokens)
	}
	return j.Tokens
}

// fits refuses a job that needs more memory than the site has free.
func (j *job) fits(site *spawn.Site) error {
	here, processes := float64(len(site.Here)), 1.0
	if site.Processes {
		processes = here
	}
	heap := float64(site.HeapBytes)
	if heap > 0 {
		heap = max(heap, leastHeapBytes)
	}
	// A plan's tables, and the reference's routing, have some words for each choice.
	choices := float64(len(j.Nodes)) * float64(j.mostTokens()) * mostTopK
	onDevice := heap + float64(j.privateBytes()) + float64(j.smallBytes()) + 12*choices
	host := processes*(spawn.ProcessBytes+32*choices) + here*float64(j.privateBytes())
	if site.Device == device.CPU {
		return enough("memory", host+here*onDevice, site.HostBytes, len(site.Here))
	}
	sharing := (len(site.Here) + site.GPUs - 1) / site.GPUs
	need := float64(sharing) * onDevice
	if site.Processes && !site.Launched {
		need += float64(sharing-1) * spawn.ContextBytes
	}
	if err := enough("GPU memory", need, site.GPUBytes, sharing); err != nil {
		return err
	}
	// Two thirds of a heap may be the network's staging.
	return enough("host memory", host+here*(heap*2/3+float64(j.smallBytes())), site.HostBytes, len(site.Here))
}

func enough(what string, need float64, free int64, ranks int) error {
	if need <= float64(free) {
		return nil
	}
	return fmt.Errorf("%d ranks need about %s of %s, but %s is free; lower --tokens, --hidden, --heap or the ranks, or use --full-every 0",
		ranks, cli.Size(need), what, cli.Size(float64(free)))
}

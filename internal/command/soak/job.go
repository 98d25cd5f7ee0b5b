package soak

import (
	"fmt"
	"slices"

	"github.com/shunter-ep/shunter/internal/command/support/spawn"
	"github.com/shunter-ep/shunter/internal/device"
)

// job is what every rank is to do. Its fields are exported for package gob.
type job struct {
	// Nodes has the node of each rank.
	Nodes                 []int
	Seed                  uint64
	Iterations, FullEvery int
	// Tokens and Hidden bound an iteration's shape. With Fixed, iterations keep to them
	// as far as their memory allows.
	Tokens, Hidden int
	Fixed          bool
	// Outages are in the order of their iterations.
	Outages []outage
}

func (j *job) nodes() int { return slices.Max(j.Nodes) + 1 }

// prepare turns the flags into the job for a site.
func (o *options) prepare(site *spawn.Site) (*job, error) {
	j := &job{
		Nodes: site.Nodes, Seed: o.seed, Iterations: o.iterations, FullEvery: o.fullEvery,
		Tokens: o.tokens, Hidden: o.hidden, Fixed: o.scenario.manyRanks,
	}
	if site.Device == device.CUDA && !o.given.Changed("full-every") {
		j.FullEvery = gpuFullEvery
	}
	if name := o.faults.onNetwork(); name != "" && j.nodes() == 1 {
		return nil, fmt.Errorf("the fault %s acts between nodes, but there is only one; split it with --nodes 2", name)
	}
	if err := j.planOutages(o.faults, o.scenario.outages); err != nil {
		return nil, err
	}
	return j, j.fits(site)
}

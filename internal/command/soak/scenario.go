package soak

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/shunter-ep/shunter/internal/command/support/spawn"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/round"
)

const scenarioRanksPerNode = 8

// scenario recreates the conditions of one report of a failure. Flags override
// its numbers. The zero scenario is a plain run.
type scenario struct {
	name, nodes                       string
	iterations, tokens, hidden, rails int
	faults                            []string
	outages                           []outageKind
	// manyRanks marks a scenario with more ranks than a GPU can hold. Unless told otherwise,
	// it runs on the CPU, in the least heap that set-up accepts, at a fixed shape.
	manyRanks bool
	// first runs on every rank before the iterations.
	first func(context.Context, *rank) error
	// checkHazard returns an error if the run passed without meeting the scenario's conditions.
	checkHazard func(*report) error
}

var scenarios = []scenario{
	{name: "soak", nodes: "2", iterations: 10_000},
	{name: "scale", nodes: "20", iterations: 20, tokens: 32, hidden: 256, manyRanks: true, faults: []string{"delay"}, checkHazard: acknowledgedLate},
	{name: "config", nodes: "16", iterations: 20, tokens: 32, hidden: 256, manyRanks: true, first: refusesTinyHeap},
	{name: "reorder", nodes: "2", iterations: 200, rails: 4, faults: []string{"delay", "reorder"}, checkHazard: striped},
	{name: "stall", nodes: "1", iterations: 20, outages: []outageKind{isLate, missesDeadline}, checkHazard: warnedOnce},
}

func scenarioNames() (names []string) {
	for _, s := range scenarios {
		names = append(names, s.name)
	}
	return names
}

// findScenario returns the plain run for an empty name.
func findScenario(name string) scenario {
	if i := slices.Index(scenarioNames(), name); i >= 0 {
		return scenarios[i]
	}
	return scenario{}
}

func acknowledgedLate(r *report) error {
	if r.lateAcks == 0 {
		return errors.New("no acknowledgement outlasted its round; run more iterations")
	}
	return nil
}

func striped(r *report) error {
	if r.rails < 2 {
		return errors.New("no rank wrote on more than one rail; use --rails 2 or more, with --transport tcp if a rank has one port")
	}
	return nil
}

func warnedOnce(r *report) error {
	if r.warnings != 1 {
		return fmt.Errorf("the late rank was named in %d warnings, not in one", r.warnings)
	}
	return nil
}

// refusesTinyHeap tries to set up a second group of the same ranks with a heap of
// one byte. That must fail, with the size that would do.
func refusesTinyHeap(ctx context.Context, r *rank) error {
	s := r.local.settings
	s.Rank, s.Size, s.Addr, s.AllGather = r.Rank(), r.Size(), "", r.Member().AllGather
	spawn.SetNodes(&s, spawn.NodeSizes(r.local.job.Nodes))
	s.Device, s.Heap, s.RaiseHeap, s.WrapEndpoint = r.Device().Info().Kind, 1, false, nil
	g, err := engine.Join(ctx, s)
	if err == nil {
		return errors.Join(errors.New("set-up accepted a heap of 1 byte"), g.Close())
	}
	for _, hostMailbox := range []bool{false, true} {
		least := round.Budget{Topology: r.Topology(), Granule: r.Device().Info().Granule, HostMailbox: hostMailbox}.Minimum()
		if strings.Contains(err.Error(), strconv.FormatInt(least, 10)) {
			return nil
		}
	}
	return fmt.Errorf("set-up refused a heap of 1 byte without giving the least size: %w", err)
}

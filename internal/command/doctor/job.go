package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/command/support/cli"
	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/sys/clock"
)

// checkJob is collective. Its error means that the ranks are out of touch; all
// other trouble becomes findings.
func (e *checker) checkJob(ctx context.Context) error {
	if err := e.join(ctx); err != nil {
		return err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() { cancel(e.watch(ctx)) }()
	err := e.checkRanks(ctx)
	return cmp.Or(context.Cause(ctx), err)
}

// watch returns once a rank has been frozen for the timeout. The waits for other
// ranks are far longer, since a rank that runs may have much to do.
func (e *checker) watch(ctx context.Context) error {
	const period = 250 * time.Millisecond
	silences := make([]time.Duration, e.launcher.Size)
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(period):
		}
		for rank := range silences {
			if e.member.Peer(rank).Presence != cluster.Silent {
				silences[rank] = 0
			} else if silences[rank] += period; silences[rank] >= e.timeout() {
				return fmt.Errorf("rank %d on %s is frozen, or cut off from the others", rank, e.member.Host(rank))
			}
		}
	}
}

func (e *checker) checkRanks(ctx context.Context) error {
	if err := e.exchange(ctx); err != nil {
		return err
	}
	e.compareRanks()
	if !e.report().CanRun {
		return nil
	}
	if e.launcher.Size == 1 && len(e.gpus) > 1 {
		e.checkLocalPaths(ctx)
	}
	if err := e.tryGroup(ctx); err != nil {
		return err
	}
	if err := e.exchange(ctx); err != nil || e.file == "" {
		return err
	}
	if !e.report().CanRun {
		return nil
	}
	return e.collect(ctx)
}

// timeout is the user's, or a minute if the variables cannot be read.
func (e *checker) timeout() time.Duration { return cmp.Or(e.settings.Timeout, time.Minute) }

// join makes a control plane that asks less than a real group's, so that ranks
// whose versions or settings differ still meet.
func (e *checker) join(ctx context.Context) (err error) {
	e.progress("waiting for %s", cli.Count(e.launcher.Size, "rank"))
	ctx, cancel := clock.WithTimeout(ctx, e.timeout())
	defer cancel()
	e.member, err = cluster.Join(ctx, cluster.Config{
		Rank: e.launcher.Rank, Size: e.launcher.Size, Addr: e.launcher.Addr, Secret: e.getenv("SHUNTER_SECRET"), Getenv: e.getenv,
		// Ranks wait here for those that are still in a set-up or a run.
		Timeout: 2*e.timeout() + runLimit,
	})
	if err == nil && e.launcher.Size > 1 {
		e.note("network", fmt.Sprintf("control and TCP use the address %v", e.member.Address()))
	}
	return err
}

func (e *checker) barrier(ctx context.Context) error { return e.member.Agree(ctx, nil) }

// exchange is collective, and brings every rank's findings up to date.
func (e *checker) exchange(ctx context.Context) error {
	infos, err := cluster.Gather(ctx, e.member, e.own)
	if err != nil {
		return err
	}
	e.infos = infos
	if odd := slices.IndexFunc(infos, func(c rankInfo) bool { return c.Collects != infos[0].Collects }); odd >= 0 {
		return fmt.Errorf("only one of ranks 0 and %d was given --collect", odd)
	}
	return nil
}

// compareRanks warns of each way in which this rank differs from most.
func (e *checker) compareRanks() {
	show := func(value string) string { return cmp.Or(value, "unset") }
	for _, what := range slices.Sorted(maps.Keys(e.own.Alike)) {
		ranks, usual := map[string]int{}, ""
		for _, c := range e.infos {
			if value, has := c.Alike[what]; has {
				if ranks[value]++; ranks[value] > ranks[usual] {
					usual = value
				}
			}
		}
		if own := e.own.Alike[what]; own != usual {
			e.warn("alike", fmt.Sprintf("%s is %s, but %s on %s", what, show(own), show(usual), cli.Count(ranks[usual], "other rank")),
				"Make it the same on all hosts, unless they are meant to differ.")
		}
	}
}

// tryGroup sets up a group as a job would, and measures the links that it needs.
func (e *checker) tryGroup(ctx context.Context) error {
	e.progress("setting up a group")
	settings := e.settings
	settings.Rank, settings.Size, settings.Addr = e.launcher.Rank, e.launcher.Size, e.launcher.Addr
	g, failed := engine.Join(ctx, settings)
	if failed == nil {
		defer g.Close()
	}
	causes, err := cluster.Gather(ctx, e.member, e.describe(failed))
	if err != nil {
		return errors.Join(failed, err)
	}
	topology := e.expectedTopology()
	if first := slices.IndexFunc(causes, func(cause string) bool { return cause != "" }); first >= 0 {
		// Each rank words the same cause in its own way.
		e.fail("set-up", causes[first], "Fix what this names. The other findings may give its cause; docs/cluster.md and docs/transports.md have more.")
		return e.checkLinks(ctx, topology, nil)
	}
	info := g.Device().Info()
	e.note("set-up", fmt.Sprintf("a group of %s on %s starts, with the %s kernels and heaps of %s",
		cli.Count(g.Size(), "rank"), cli.Count(len(g.Topology().Members), "node"), info.Kernels, cli.Size(float64(g.HeapBytes()))))
	if info.Kind == device.CUDA {
		if err := e.checkPeers(ctx, g); err != nil {
			return err
		}
	}
	return e.checkLinks(ctx, g.Topology(), g)
}

// describe returns an error's text without the secret, or "" for nil.
func (e *checker) describe(err error) string {
	if err == nil {
		return ""
	}
	return e.hide(err.Error())
}

// expectedTopology has the nodes that the job would have with full peer access.
func (e *checker) expectedTopology() *round.Topology {
	hosts := round.NewTopology(e.member.Nodes())
	most := cmp.Or(e.infos[0].RanksPerNode, len(e.infos))
	numbers, nodes := map[[2]int]int{}, make([]int, len(e.infos))
	for rank := range nodes {
		part := [2]int{hosts.Node[rank], hosts.Local[rank] / most}
		if _, seen := numbers[part]; !seen {
			numbers[part] = len(numbers)
		}
		nodes[rank] = numbers[part]
	}
	return round.NewTopology(nodes)
}

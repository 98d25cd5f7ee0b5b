package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/clock"
)

// A history is what each rank tells the others at the start of a later epoch.
type history struct {
	// Epoch is the group's field of that name, and so 0 in a new process.
	Epoch uint64
	UUID  string
	// Tables is the digest of the rank's placement tables.
	Tables string
	// Shared has the numbers of its shared buffers.
	Shared []int
	// The next epoch counts on from the highest of each of these.
	Next               layout.Round
	Mappings, Channels int
	Placers            Placer
}

// A groupState is the snapshot that one rank of the latest epoch sends to all others.
type groupState struct {
	Params parameters
	Shared []sharedDescriptor
	// Placers is left out if all ranks have the same.
	Placers []placerSnapshot
}

// confirmTime is how long a rank whose set-up has failed waits for the others to confirm that
// they are still there.
const confirmTime = 5 * time.Second

// resume is collective, and sets up an epoch after the first, in a new process too. Its error
// wraps cluster.ErrGone unless all ranks are still there. A rank that leaves also makes the
// work that others were doing with it fail, and some ranks may see only that failure.
func (g *Group) resume(ctx context.Context) error {
	err := g.reopen(ctx)
	if err == nil || errors.Is(err, cluster.ErrGone) {
		return err
	}
	confirming, cancel := clock.WithTimeout(ctx, confirmTime)
	defer cancel()
	if g.member.Agree(confirming, nil) != nil && ctx.Err() == nil {
		return fmt.Errorf("%w: %w", cluster.ErrGone, err)
	}
	return err
}

func (g *Group) reopen(ctx context.Context) (err error) {
	mine := history{Epoch: g.epoch, Next: g.nextRound, Mappings: g.heap.mappings}
	if g.device == nil {
		err = g.openDevice()
	} else {
		mine.Channels = g.scheduler.MostChannels
	}
	if err := g.member.Agree(ctx, err); err != nil {
		return err
	}
	if err := g.commits.resolveInDoubt(ctx); err != nil {
		return err
	}
	snapshots := g.placers.snapshots()
	mine.UUID, mine.Tables, mine.Placers = g.device.Info().UUID, digest(snapshots), g.placers.last
	for _, d := range g.shared.descriptors() {
		mine.Shared = append(mine.Shared, d.Number)
	}
	histories, err := cluster.Gather(ctx, g.member, mine)
	if err != nil {
		return err
	}
	source, merged := mergeHistories(histories)
	var own groupState
	if source == g.rank {
		// A buffer that any rank has freed is freed for all.
		own = groupState{Params: g.params, Shared: slices.DeleteFunc(g.shared.descriptors(), func(d sharedDescriptor) bool {
			return slices.ContainsFunc(histories, func(h history) bool { return h.Epoch == mine.Epoch && !slices.Contains(h.Shared, d.Number) })
		})}
		if slices.ContainsFunc(histories, func(h history) bool { return h.Tables != "" && h.Tables != mine.Tables }) {
			own.Placers = snapshots
		}
	}
	states, err := cluster.Gather(ctx, g.member, own)
	if err != nil {
		return err
	}
	if g.epoch == 0 {
		err = g.replaceLostRank(states[source].Params, histories)
	} else {
		err = g.unmap(histories)
	}
	if err == nil {
		err = g.placers.inherit(states[source].Placers)
	}
	if err == nil {
		g.heap.mappings, g.placers.last = merged.Mappings, merged.Placers
		err = g.assignRelays(merged.Channels)
	}
	if err := g.member.Agree(ctx, err); err != nil {
		return err
	}
	if g.params.Kind == device.CUDA && g.hasNewProcess(histories) {
		if err := g.recheckPath(ctx); err != nil {
			return err
		}
	}
	if err := g.shared.remap(ctx, states[source].Shared); err != nil {
		return err
	}
	if staged, err := g.network.chooseTransport(ctx); err != nil {
		return err
	} else if staged != g.params.Staged {
		return errors.New("the NICs no longer reach GPU memory on every rank; see shunter doctor")
	}
	g.shrink = shrink{}
	return g.open(ctx, merged.Next)
}

func (r *rankInfo) hasNewProcess(histories []history) bool {
	for rank, h := range histories {
		if h.Epoch == 0 && !r.member.Lost(rank) {
			return true
		}
	}
	return false
}

// mergeHistories returns the lowest rank of the latest epoch, and the highest value of each
// number.
func mergeHistories(histories []history) (source int, merged history) {
	for rank, h := range histories {
		if h.Epoch > merged.Epoch {
			source, merged.Epoch, merged.Next = rank, h.Epoch, h.Next
		} else if h.Epoch == merged.Epoch {
			merged.Next = later(merged.Next, h.Next)
		}
		merged.Mappings, merged.Channels, merged.Placers = max(merged.Mappings, h.Mappings), max(merged.Channels, h.Channels), max(merged.Placers, h.Placers)
	}
	return source, merged
}

// replaceLostRank sets a new process up in the place of a lost rank.
func (g *Group) replaceLostRank(c parameters, histories []history) error {
	if kind := g.device.Info().Kind; kind != c.Kind {
		return fmt.Errorf("its device is %s, but the group's is %s; set SHUNTER_DEVICE", kind, c.Kind)
	}
	if err := g.adopt(c); err != nil {
		return err
	}
	for rank, h := range histories {
		// A host-assisted wait needs mailboxes in host memory.
		if c.Kind == device.CUDA && c.HostMailbox && h.UUID == histories[g.rank].UUID && !g.member.SameProcess(rank) {
			g.assistWaits()
		}
	}
	return nil
}

// assignRelays gives the relaying of lost ranks to those that go on. The number of relay
// channels never falls, so that a captured graph cannot silently differ from an eager call.
func (g *Group) assignRelays(channels int) error {
	topology := g.scheduler.Without(g.member.LostRanks())
	topology.MostChannels = max(topology.MostChannels, channels)
	if links := len(topology.Linked(g.rank)); links > topology.LinkRoom {
		return fmt.Errorf("it would need %d links to other nodes, but has room for %d; too few ranks are left on its node, so name the ranks without those",
			links, topology.LinkRoom)
	}
	g.withEpoch(func() { g.scheduler.Topology = topology })
	lost := make([]bool, g.size)
	for rank := range lost {
		lost[rank] = topology.Lost(rank)
	}
	return g.placers.rewriteTables(lost)
}

// unmap releases the memory that this rank has shared with others in the last epoch. It keeps
// its own control words and its own part of each shared buffer.
func (g *Group) unmap(histories []history) error {
	exposed, err := g.heap.blankHeaders(func(rank int) bool { return histories[rank].Epoch == 0 })
	return errors.Join(err, g.shared.unmapPeers(exposed), g.heap.unmap())
}

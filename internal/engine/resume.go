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
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// A history is what each rank tells the others at the start of a later epoch.
type history struct {
	// Epoch is the group's field of that name, and so 0 in a new process.
	Epoch uint64
	UUID  string
	// Tables is the digest of the rank's placers.
	Tables string
	// Shared has the numbers of its shared buffers.
	Shared []int
	// The next epoch counts on from the highest of each of these.
	Next               layout.Round
	Mappings, Channels int
	Placers            Placer
}

// A legacy is what the rank that has been through the latest epoch hands on.
type legacy struct {
	Charter charter
	Shared  []deed
	// Placers is left out if all ranks have the same.
	Placers []bequest
}

// confirmTime is how long a rank whose resuming has failed waits to hear that all others' has.
const confirmTime = 5 * time.Second

// resume is collective, and sets a later epoch up, in a new process too. Its error wraps
// cluster.ErrGone unless all ranks are there to share it: the going of one also fails
// the work that others had with it, and some may learn of that first.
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
	mine := history{Epoch: g.epoch, Next: g.next, Mappings: g.mappings}
	if g.device == nil {
		err = g.openDevice()
	} else {
		mine.Channels = g.scheduler.MostChannels
	}
	if err := g.member.Agree(ctx, err); err != nil {
		return err
	}
	if err := g.settleChange(ctx); err != nil {
		return err
	}
	bequests := g.bequests()
	mine.UUID, mine.Tables, mine.Placers = g.device.Info().UUID, digest(bequests), g.placers.last
	for _, d := range g.deeds() {
		mine.Shared = append(mine.Shared, d.Number)
	}
	histories, err := cluster.Gather(ctx, g.member, mine)
	if err != nil {
		return err
	}
	elder, pooled := pool(histories)
	var own legacy
	if elder == g.rank {
		// A buffer that any rank has freed is freed for all.
		own = legacy{Charter: g.charter, Shared: slices.DeleteFunc(g.deeds(), func(d deed) bool {
			return slices.ContainsFunc(histories, func(h history) bool { return h.Epoch == mine.Epoch && !slices.Contains(h.Shared, d.Number) })
		})}
		if slices.ContainsFunc(histories, func(h history) bool { return h.Tables != "" && h.Tables != mine.Tables }) {
			own.Placers = bequests
		}
	}
	legacies, err := cluster.Gather(ctx, g.member, own)
	if err != nil {
		return err
	}
	if g.epoch == 0 {
		err = g.succeed(legacies[elder].Charter, histories)
	} else {
		err = g.unmap(histories)
	}
	if err == nil {
		err = g.inherit(legacies[elder].Placers)
	}
	if err == nil {
		g.mappings, g.placers.last = pooled.Mappings, pooled.Placers
		err = g.dealRelays(pooled.Channels)
	}
	if err := g.member.Agree(ctx, err); err != nil {
		return err
	}
	if err := g.reshare(ctx, legacies[elder].Shared); err != nil {
		return err
	}
	if staged, err := g.chooseNetwork(ctx); err != nil {
		return err
	} else if staged != g.scheduler.Staged {
		return errors.New("the NICs no longer reach GPU memory on every rank; see shunter doctor")
	}
	g.shrink.begin()
	return g.open(ctx, pooled.Next)
}

// pool returns the lowest rank of the latest epoch, and the highest of each number.
func pool(histories []history) (elder int, pooled history) {
	for rank, h := range histories {
		if h.Epoch > pooled.Epoch {
			elder, pooled.Epoch, pooled.Next = rank, h.Epoch, h.Next
		} else if h.Epoch == pooled.Epoch {
			pooled.Next = later(pooled.Next, h.Next)
		}
		pooled.Mappings, pooled.Channels, pooled.Placers = max(pooled.Mappings, h.Mappings), max(pooled.Channels, h.Channels), max(pooled.Placers, h.Placers)
	}
	return elder, pooled
}

// succeed fits a new process into the place of a lost rank.
func (g *Group) succeed(c charter, histories []history) error {
	if kind := g.device.Info().Kind; kind != c.Kind {
		return fmt.Errorf("its device is %s, but the group's is %s; set SHUNTER_DEVICE", kind, c.Kind)
	}
	for rank, h := range histories {
		// The host can wait in a kernel's stead only if it sees the mailboxes.
		if c.Kind == device.CUDA && c.HostMailbox && h.UUID == histories[g.rank].UUID && !g.member.SameProcess(rank) {
			g.tables.Gated = 1
		}
	}
	return g.abide(c)
}

// unmap gives up all that this rank has shared with others, but for its control
// words and its own shared buffers.
func (g *Group) unmap(histories []history) (err error) {
	own := g.scheduler.Local[g.rank]
	for local, rank := range g.members {
		if g.control[local] == nil || histories[rank].Epoch != 0 {
			continue
		}
		// It is lost or replaced. If it is only late, it must not find its headers and go on.
		if g.exposed = true; g.slots != nil && g.slots[local] != nil {
			blank := make([]layout.Mailbox, layout.Slots)
			err = errors.Join(err, g.Write(mem.Addr(g.mailbox(g.rank, int(rank))), mem.Bytes(blank)))
		}
	}
	err = errors.Join(err, g.unshare(), g.wire.close(), g.slots.close(), g.mailboxes.close(), g.control.closeBut(own))
	g.wire, g.slots, g.mailboxes = nil, nil, nil
	return err
}

// dealRelays gives the ranks that go on the work of those that do not. The relay channels
// never grow fewer, so that no graph differs from an eager call unnoticed.
func (g *Group) dealRelays(channels int) error {
	topology := g.scheduler.Without(g.member.LostRanks())
	topology.MostChannels = max(topology.MostChannels, channels)
	if links := len(topology.Linked(g.rank)); links > topology.LinkRoom {
		return fmt.Errorf("it would need %d links to other nodes, but has room for %d; too few ranks are left on its node, so name the ranks without those",
			links, topology.LinkRoom)
	}
	g.swap(func() { g.scheduler.Topology = topology })
	lost := make([]bool, g.size)
	for rank := range lost {
		lost[rank] = topology.Lost(rank)
	}
	return g.replan(lost)
}

package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/shunter-ep/shunter/internal/command/support/workload"
	"github.com/shunter-ep/shunter/internal/device/cuda"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/verify/reference"
)

// mirror runs the ranks of one node in turn on one GPU, so that each has all of it. A
// rank's signals come back as those of its peers, whose earlier turns have left their data.
// With a paced NIC there is only the timed rank, whose own data stands for its peers'.
type mirror struct {
	*localRanks
	// timed is the rank with the most bytes on its link. The results of the next rank, its
	// receiver, are checked too, since they show what the timed rank has sent.
	timed, receiver *rank
	counts          []rowCounts
	// first is the first round of the latest turn.
	first layout.Round
}

func (r *rank) cuda() *cuda.Device { return r.Device().(*cuda.Device) }

// newMirror makes the plans and the memory of all ranks.
func (c *localRanks) newMirror(ctx context.Context) (*mirror, error) {
	c.progress.Begin("planning")
	c.routing, c.rows = c.layer(), workload.NewRows(seed, c.Hidden+4)
	m := &mirror{localRanks: c, counts: countRows(c.routing, c.ranks[0].Topology())}
	busiest := slices.MaxFunc(c.ranks, func(a, b *rank) int { return cmp.Compare(m.counts[a.Rank()].peers, m.counts[b.Rank()].peers) })
	m.timed, m.receiver = busiest, c.ranks[(busiest.Rank()+1)%len(c.ranks)]
	c.gpus.stream = m.timed.gpu.stream
	if err := c.everywhere(ctx, (*rank).prepareTokens); err != nil {
		return nil, err
	}
	for _, step := range []func(context.Context) error{m.reflect, m.count, m.prepareRows} {
		if err := step(ctx); err != nil {
			return nil, err
		}
	}
	return m, nil
}

// reflect has each rank's signals come back to it, and sets up the timed rank's link.
func (m *mirror) reflect(ctx context.Context) error {
	if gpu := m.timed.cuda(); m.nic != nil {
		if gpu.AssumeLink(m.LinkRate); m.LinkRate > 0 {
			gpu.Pace(m.LinkRate)
		}
		return nil
	}
	slots := map[int]mem.Addr{}
	for _, r := range m.peers() {
		if !m.PCIe {
			break
		}
		pinned, err := m.gpus.pin(r.HeapBytes())
		if err != nil {
			return err
		}
		slots[r.Rank()] = mem.Of(pinned)
	}
	for _, r := range m.ranks {
		if err := r.cuda().Mirror(slots); err != nil {
			return err
		}
	}
	gpu, rate := m.timed.cuda(), m.LinkRate
	if !m.PCIe {
		gpu.Pace(rate)
	} else if err := gpu.MeasureLink(ctx); err != nil {
		return err
	}
	// The peers must cut their waves into parts as the timed rank does.
	rate = cmp.Or(rate, gpu.LinkRate())
	for _, r := range m.ranks {
		r.cuda().AssumeLink(rate)
	}
	return nil
}

// peers returns all ranks but the timed one.
func (m *mirror) peers() []*rank {
	return slices.DeleteFunc(slices.Clone(m.ranks), func(r *rank) bool { return r == m.timed })
}

// asTurnOf calls f, in which a rank makes calls and waits for them. On one node, those always use the same slots.
func (m *mirror) asTurnOf(ctx context.Context, r *rank, f func() error) (err error) {
	if m.nic == nil {
		m.first, err = r.cuda().Rewind()
	} else if m.first, err = r.cuda().NextRound(); err == nil {
		return m.nic.during(ctx, f)
	}
	if err != nil {
		return err
	}
	return f()
}

// inTurn has one rank after another make a call.
func (m *mirror) inTurn(ctx context.Context, ranks []*rank, call func(*rank, context.Context) error) error {
	for _, r := range ranks {
		if err := m.asTurnOf(ctx, r, func() error { return errors.Join(call(r, ctx), r.wait(ctx)) }); err != nil {
			return err
		}
		if r.sent.Waves > layout.Slots && m.nic == nil {
			return fmt.Errorf("a call takes %d waves, but --link-rate can prepare the peers' data for only %d; raise --heap", r.sent.Waves, layout.Slots)
		}
	}
	return nil
}

// twice lists all ranks twice. Each finds the data of all others in its second turn.
func (m *mirror) twice() []*rank { return slices.Concat(m.ranks, m.ranks) }

// count makes the plans that have exact sizes.
func (m *mirror) count(ctx context.Context) (err error) {
	if m.capped() {
		return nil
	}
	if err := m.inTurn(ctx, m.twice(), (*rank).count); err != nil {
		return err
	}
	for _, r := range m.ranks {
		// A rank has read only its own header, so it takes its own tokens for the most.
		size, _ := r.plan.Size()
		size.MostTokens = int64(m.Tokens)
		table := r.plan.SendTable
		if r.plan, err = r.RestorePlan(r.plan.Shape(), size); err != nil {
			return err
		}
		r.plan.SendTable = table
	}
	return nil
}

// prepareRows gives the peers one set of the experts' rows between them.
func (m *mirror) prepareRows(ctx context.Context) error {
	if m.Shared || m.nic != nil {
		return m.everywhere(ctx, (*rank).prepareRows)
	}
	largest := slices.MaxFunc(m.peers(), func(a, b *rank) int { return cmp.Compare(a.plan.Rows(), b.plan.Rows()) })
	if err := errors.Join(m.timed.prepareRows(ctx), largest.prepareRows(ctx)); err != nil {
		return err
	}
	for _, r := range m.peers() {
		if r == largest {
			continue
		}
		r.dispatch.Out, r.dispatch.OutScales.Span, r.combine.In = largest.dispatch.Out, largest.dispatch.OutScales.Span, largest.combine.In
		if err := r.prepareMetadata(); err != nil {
			return err
		}
	}
	return nil
}

// only returns some tables of one rank, and none of the others.
func only(one *rank, tables func(*rank) []table) func(*rank) []table {
	return func(r *rank) []table {
		if r != one {
			return nil
		}
		return tables(r)
	}
}

// turn returns a rank's turn at a call. A combine begins by writing the experts' rows that
// somebody checks, since the previous peer has used the same memory.
func (m *mirror) turn(op *operation) func(*rank, context.Context) error {
	checked := func(r *rank) []table {
		rows := r.expertRows()
		rows[0].rows = slices.DeleteFunc(slices.Clone(rows[0].rows), func(row reference.Row) bool {
			return row.Source != m.timed.Rank() && row.Source != m.receiver.Rank()
		})
		return rows
	}
	return func(r *rank, ctx context.Context) error {
		if op == &combining && m.nic == nil {
			if err := m.fill(ctx, only(r, checked)); err != nil {
				return err
			}
		}
		return m.inARow(ctx, r, op, layout.Slots)
	}
}

// inARow queues a decode call that many times, and any other call once. A decode of one wave
// thus leaves its data in all slots.
func (m *mirror) inARow(ctx context.Context, r *rank, op *operation, calls int) error {
	call := func() error {
		err := op.start(r, ctx, r.queue(), m.hooked())
		if err == nil && m.hooked() {
			err = r.Receive(ctx, r.sent.Serial, r.Queue().Stream)
		}
		return err
	}
	err := call()
	for ; calls > 1 && m.Decode && r.sent.Waves == 1 && err == nil; calls-- {
		err = call()
	}
	return err
}

// verify checks what the timed rank has written, and then what its receiver makes of that.
func (m *mirror) verify(ctx context.Context, op *operation) error {
	check := func(r *rank) error { return m.check(ctx, &operation{name: op.name, outputs: only(r, op.outputs)}) }
	if m.nic != nil {
		return check(m.timed)
	}
	if m.direct(op) && op == &dispatching {
		// The peers write the rows of a shared buffer, and have not since it was poisoned.
		return cmp.Or(m.inTurn(ctx, m.peers(), m.turn(op)), check(m.timed), check(m.receiver))
	}
	return cmp.Or(check(m.timed), m.receiver.poison(ctx, op), m.inTurn(ctx, []*rank{m.receiver}, m.turn(op)), check(m.receiver))
}

package engine

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"sync"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/membership"
	"github.com/shunter-ep/shunter/internal/protocol/placement"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// Placer names a placement table at a fixed address on the device. A group can
// have many, such as one per layer. All ranks number them alike, from 1.
type Placer int64

// placers are a group's tables. The group's mu guards them.
type placers struct {
	// mu lets Place do without the group's. It is held as well to change all or a table
	// on the device, and alone for placing. It follows memoryMu.
	mu   sync.Mutex
	all  map[Placer]*placer
	last Placer
	lost []bool
	// unclaimed is a placer that a recovery has made for a call which had failed.
	unclaimed Placer
	// placing is kept so that Place allocates nothing.
	placing layout.Placing
}

func (ps *placers) put(number Placer, p *placer) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if ps.all == nil {
		ps.all = map[Placer]*placer{}
	}
	ps.all[number] = p
}

type placer struct {
	table        *placement.Table
	seatsPerRank int
	forks        mem.Span
	Progress
	// latest is the latest change of it that this rank has prepared.
	latest membership.ID
}

// Progress tells a caller that has staged tensors for a change what has become of it.
type Progress struct {
	// Steps counts the group's calls of Step, and Applied the steps and the replacements of
	// the table that this rank has taken part in.
	Steps, Applied uint64
	// Completed is set if some ranks' latest call failed, and a recovery applied it there.
	Completed bool
	// InDoubt is set while the next recovery may still apply a call that has failed.
	InDoubt bool
}

// begin notes that a change has been prepared, which may be one of a placer.
func (ps *placers) begin(number Placer, id membership.ID) {
	if ps.unclaimed = 0; ps.all[number] != nil {
		ps.all[number].latest = id
	}
}

func (ps *placers) noteCompleted(id membership.ID, completed bool) {
	for _, p := range ps.all {
		if p.latest == id && id != (membership.ID{}) {
			p.Completed = completed
		}
	}
}

var errNoPlacer = errors.New("its placer was freed, or belongs to another group")

// Installation holds the arguments of Install.
type Installation struct {
	// Placer is the one whose table is replaced, or 0 for a new one.
	Placer Placer
	// Table is the text of the table.
	Table []byte
	// SeatsPerRank, for a new placer, leaves room for later tables. If it is 0, there
	// is just enough for this one.
	SeatsPerRank int
	// Reason, if not nil, is why the caller cannot make the call.
	Reason error
}

// Install is collective, and puts a table in force on all ranks or on none. Every
// Place with the old table must have run.
//
// If it fails the group, the recovery leaves all ranks with the old table or all with
// the new. In that case the same call again returns at once, on the ranks that make it.
func (g *Group) Install(ctx context.Context, in Installation) (Placer, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if err := g.unusable(); err != nil {
		return 0, err
	}
	if number := g.installed(&in); number != 0 {
		g.placers.unclaimed = 0
		return number, nil
	}
	p, reason := g.preparePlacer(&in)
	c, number := &change{offer: newOffer(callInstall, reason), subject: in.Placer}, cmp.Or(in.Placer, g.placers.last+1)
	if reason == nil {
		c.Signature = []term{
			{"gives its table to another placer", fmt.Sprint(number)},
			{"holds another placement table", fmt.Sprintf("%x", sha256.Sum256(p.table.Encode()))},
			{"asks for another number of seats", fmt.Sprint(p.seatsPerRank)},
		}
		c.apply = func(late bool) error { return g.putInForce(number, p, late) }
		if in.Placer == 0 {
			c.drop = func() error { return g.Free(p.forks) }
		}
	}
	if err := g.commit(ctx, c); err != nil {
		return 0, err
	}
	return number, nil
}

// installed returns the placer for which a recovery has completed this very call, or 0.
func (g *Group) installed(in *Installation) Placer {
	number := cmp.Or(in.Placer, g.placers.unclaimed)
	p := g.placers.all[number]
	if p == nil || in.Reason != nil || in.Placer != 0 && !p.Completed {
		return 0
	}
	t, err := placement.Decode(in.Table)
	if err != nil || !bytes.Equal(t.Encode(), p.table.Encode()) || in.Placer == 0 && cmp.Or(in.SeatsPerRank, t.SeatsPerRank()) != p.seatsPerRank {
		return 0
	}
	return number
}

// putInForce applies an installation. If it is late, the device gets the table from replan.
func (g *Group) putInForce(number Placer, p *placer, late bool) error {
	switch ps := &g.placers; {
	case number > ps.last:
		if ps.last = number; late {
			ps.unclaimed = number
		}
	case ps.all[number] == nil:
		return nil // It was freed while the change was in doubt.
	default:
		p.Applied, p.Completed, p.latest = p.Applied+1, false, ps.all[number].latest
	}
	if g.placers.put(number, p); late {
		return nil
	}
	g.recordTable(number, p, false)
	if err := g.writeForks(p); err != nil {
		g.failure = g.deviceFailure(err)
	}
	return g.failure
}

// Step is collective, and counts a step of training with a placer on all ranks or on
// none. A caller that has staged the sums of its replicas' gradients applies them if the
// placer's Progress shows the step.
func (g *Group) Step(ctx context.Context, number Placer) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	p, reason := g.placers.all[number], error(nil)
	if p == nil {
		reason = errNoPlacer
	}
	return g.commit(ctx, &change{
		offer: newOffer(callStep, reason, term{"sums them for another placer", fmt.Sprint(number)}), subject: number,
		apply: func(bool) error {
			p.Steps, p.Applied, p.Completed = p.Steps+1, p.Applied+1, false
			return nil
		},
	})
}

// preparePlacer returns what the placer is to become, and changes nothing that is in force.
func (g *Group) preparePlacer(in *Installation) (*placer, error) {
	if in.Reason != nil {
		return nil, in.Reason
	}
	t, err := placement.Decode(in.Table)
	if err != nil {
		return nil, err
	}
	p := &placer{table: t, seatsPerRank: in.SeatsPerRank}
	switch old := g.placers.all[in.Placer]; {
	case in.Placer == 0 && in.SeatsPerRank == 0:
		p.seatsPerRank = t.SeatsPerRank()
	case in.Placer == 0:
	case old == nil:
		return nil, errNoPlacer
	case old.table.Experts != t.Experts:
		return nil, fmt.Errorf("it has %d experts, but the table that it would replace has %d", t.Experts, old.table.Experts)
	default:
		p.seatsPerRank, p.forks, p.Progress, p.latest = old.seatsPerRank, old.forks, old.Progress, old.latest
	}
	switch {
	case len(t.Ranks) != g.Size():
		return nil, fmt.Errorf("it is for %d ranks, but the group has %d", len(t.Ranks), g.Size())
	case t.SeatsPerRank() > p.seatsPerRank:
		return nil, fmt.Errorf("it puts %d experts on a rank, but there are %d seats per rank; make a placer with more", t.SeatsPerRank(), p.seatsPerRank)
	}
	if err = placement.CheckSeats(g.Size(), p.seatsPerRank); err == nil && in.Placer == 0 {
		p.forks, err = g.Alloc(int64(placement.MostForks(t.Experts, g.Size()*p.seatsPerRank)) * mem.SizeOf[layout.Fork]())
	}
	return p, err
}

func (g *Group) writeForks(p *placer) error {
	view := placement.View{Rank: g.Rank(), SeatsPerRank: p.seatsPerRank, Nodes: g.Topology().Node, Lost: g.placers.lost}
	forks := mem.Bytes(p.table.Forks(view))
	g.placers.mu.Lock()
	defer g.placers.mu.Unlock()
	return mem.Pinned(forks, func(host mem.Addr) error { return g.device.Copy(p.forks.Addr, host, int64(len(forks))) })
}

// replan rewrites every table, so that the copies on living ranks take over from
// those on lost ones. Later tables are treated alike. The caller holds mu, and no
// Place is running.
func (g *Group) replan(lost []bool) error {
	g.placers.lost = append([]bool(nil), lost...)
	for number, p := range g.placers.all {
		g.recordTable(number, p, true)
		if err := g.writeForks(p); err != nil {
			return err
		}
	}
	return nil
}

// FreePlacer releases a table that no queued call or graph uses. It is not
// collective, and does nothing the second time.
func (g *Group) FreePlacer(number Placer) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	p := g.placers.all[number]
	if p == nil {
		return nil
	}
	g.placers.mu.Lock()
	delete(g.placers.all, number)
	g.placers.mu.Unlock()
	return g.Free(p.forks)
}

// Placing holds the arguments of Place. IDs and Out have an int64 per token and
// choice, and may be the same memory.
type Placing struct {
	Placer       Placer
	Tokens, TopK int
	IDs, Out     mem.Span
}

// Place turns experts' ids into seats, for a plan whose experts are the seats of all
// ranks. It is not collective, and a graph can capture it. On a Lasting queue it does not
// wait for another goroutine's call; on any other it takes its place among the steps.
func (g *Group) Place(a *Placing, q device.Queue) error {
	if !q.Lasting {
		g.mu.Lock()
		defer g.mu.Unlock()
	}
	return g.withMemory(func() error { return g.place(a, q) })
}

func (g *Group) place(a *Placing, q device.Queue) error {
	g.placers.mu.Lock()
	defer g.placers.mu.Unlock()
	p := g.placers.all[a.Placer]
	if p == nil {
		return fmt.Errorf("shunter: cannot place the ids: %w", errNoPlacer)
	}
	shape, choices := plan.Shape{Tokens: a.Tokens, TopK: a.TopK, Experts: p.table.Experts}, int64(a.Tokens)*int64(a.TopK)
	need := needs{shape.Check(g.Size())}
	g.placers.placing = layout.Placing{
		Tokens: int32(a.Tokens), TopK: int32(a.TopK), Experts: int32(p.table.Experts), Seats: int32(g.Size() * p.seatsPerRank),
		Rank: int64(g.Rank()), Forks: mem.Ptr[layout.Fork](p.forks.Addr),
		IDs: array[int64](&need, "the ids", a.IDs, choices), Out: array[int64](&need, "the seats", a.Out, choices),
	}
	if a.IDs.Addr != a.Out.Addr {
		need.apart(a.IDs.Addr, a.Out.Addr, 8*choices, 8*choices)
	}
	if need.err != nil {
		return fmt.Errorf("shunter: cannot place the ids: %w", need.err)
	}
	if choices == 0 {
		return nil
	}
	return g.device.Place(&g.placers.placing, q)
}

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

// placers are a group's placement tables. The group's lock guards them.
type placers struct {
	*rankInfo
	memory   *memory
	recorder *recorder

	// mu lets Place run without the group's lock. It guards placing. Changing the map all, or
	// a table on the device, needs both locks. It is taken after the memory's lock.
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

// Install is collective, and puts a table in force on all ranks or on none. Every Place with
// the old table must have run.
//
// If the group breaks during the call, the recovery leaves all ranks with the old table or all
// with the new one. In the second case, repeating the call returns at once, without waiting
// for other ranks.
func (g *Group) Install(ctx context.Context, in Installation) (Placer, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if err := g.health.unusable(); err != nil {
		return 0, err
	}
	if number := g.placers.installed(&in); number != 0 {
		g.placers.unclaimed = 0
		return number, nil
	}
	p, reason := g.placers.prepare(&in)
	c, number := &change{offer: newOffer(callInstall, reason), subject: in.Placer}, cmp.Or(in.Placer, g.placers.last+1)
	if reason == nil {
		c.Signature = []field{
			{"gives its table to another placer", fmt.Sprint(number)},
			{"holds another placement table", fmt.Sprintf("%x", sha256.Sum256(p.table.Encode()))},
			{"asks for another number of seats", fmt.Sprint(p.seatsPerRank)},
		}
		c.apply = func(late bool) error { return g.applyInstall(number, p, late) }
		if in.Placer == 0 {
			c.drop = func() error { return g.Free(p.forks) }
		}
	}
	if err := g.commits.commit(ctx, c); err != nil {
		return 0, err
	}
	return number, nil
}

// installed returns the placer for which a recovery has completed this very call, or 0.
func (ps *placers) installed(in *Installation) Placer {
	number := cmp.Or(in.Placer, ps.unclaimed)
	p := ps.all[number]
	if p == nil || in.Reason != nil || in.Placer != 0 && !p.Completed {
		return 0
	}
	t, err := placement.Decode(in.Table)
	if err != nil || !bytes.Equal(t.Encode(), p.table.Encode()) || in.Placer == 0 && cmp.Or(in.SeatsPerRank, t.SeatsPerRank()) != p.seatsPerRank {
		return 0
	}
	return number
}

// applyInstall applies an installation. If a recovery does so (late), rewriteTables copies the
// table to the device afterwards.
func (g *Group) applyInstall(number Placer, p *placer, late bool) error {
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
	g.recorder.recordTable(number, p, false)
	if err := g.placers.writeTable(p); err != nil {
		g.health.failure = g.health.deviceFailure(err)
	}
	return g.health.failure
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
	return g.commits.commit(ctx, &change{
		offer: newOffer(callStep, reason, field{"sums them for another placer", fmt.Sprint(number)}), subject: number,
		apply: func(bool) error {
			p.Steps, p.Applied, p.Completed = p.Steps+1, p.Applied+1, false
			return nil
		},
	})
}

// prepare returns what the placer is to become, and changes nothing that is in force.
func (ps *placers) prepare(in *Installation) (*placer, error) {
	if in.Reason != nil {
		return nil, in.Reason
	}
	t, err := placement.Decode(in.Table)
	if err != nil {
		return nil, err
	}
	p := &placer{table: t, seatsPerRank: in.SeatsPerRank}
	switch old := ps.all[in.Placer]; {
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
	case len(t.Ranks) != ps.Size():
		return nil, fmt.Errorf("it is for %d ranks, but the group has %d", len(t.Ranks), ps.Size())
	case t.SeatsPerRank() > p.seatsPerRank:
		return nil, fmt.Errorf("it puts %d experts on a rank, but there are %d seats per rank; make a placer with more", t.SeatsPerRank(), p.seatsPerRank)
	}
	if err = placement.CheckSeats(ps.Size(), p.seatsPerRank); err == nil && in.Placer == 0 {
		p.forks, err = ps.memory.Alloc(int64(placement.MostForks(t.Experts, ps.Size()*p.seatsPerRank)) * mem.SizeOf[layout.Fork]())
	}
	return p, err
}

func (ps *placers) writeTable(p *placer) error {
	view := placement.View{Rank: ps.Rank(), SeatsPerRank: p.seatsPerRank, Nodes: ps.Topology().Node, Lost: ps.lost}
	forks := mem.Bytes(p.table.Forks(view))
	ps.mu.Lock()
	defer ps.mu.Unlock()
	return mem.Pinned(forks, func(host mem.Addr) error { return ps.device.Copy(p.forks.Addr, host, int64(len(forks))) })
}

// rewriteTables rewrites every table on the device, so that replicas on the remaining ranks
// take over from those on lost ones. Tables that are installed later avoid those ranks too. No
// Place may be running.
func (ps *placers) rewriteTables(lost []bool) error {
	ps.lost = append([]bool(nil), lost...)
	for number, p := range ps.all {
		ps.recorder.recordTable(number, p, true)
		if err := ps.writeTable(p); err != nil {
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

// Place turns experts' ids into seats, for a plan whose experts are the seats of all ranks. A
// seat is the place of one replica on one rank. Place is not collective, and a graph can
// capture it. On a Lasting queue it does not wait for another goroutine's call. On any other
// queue it is ordered with the steps of the calls.
func (g *Group) Place(a *Placing, q device.Queue) error {
	if !q.Lasting {
		g.mu.Lock()
		defer g.mu.Unlock()
	}
	return g.memory.whileOpen(func() error { return g.placers.place(a, q) })
}

func (ps *placers) place(a *Placing, q device.Queue) error {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	p := ps.all[a.Placer]
	if p == nil {
		return fmt.Errorf("shunter: cannot place the ids: %w", errNoPlacer)
	}
	shape, choices := plan.Shape{Tokens: a.Tokens, TopK: a.TopK, Experts: p.table.Experts}, int64(a.Tokens)*int64(a.TopK)
	args := checker{shape.Check(ps.Size())}
	ps.placing = layout.Placing{
		Tokens: int32(a.Tokens), TopK: int32(a.TopK), Experts: int32(p.table.Experts), Seats: int32(ps.Size() * p.seatsPerRank),
		Rank: int64(ps.Rank()), Forks: mem.Ptr[layout.Fork](p.forks.Addr),
		IDs: array[int64](&args, "the ids", a.IDs, choices), Out: array[int64](&args, "the seats", a.Out, choices),
	}
	if a.IDs.Addr != a.Out.Addr {
		args.apart(a.IDs.Addr, a.Out.Addr, 8*choices, 8*choices)
	}
	if args.err != nil {
		return fmt.Errorf("shunter: cannot place the ids: %w", args.err)
	}
	if choices == 0 {
		return nil
	}
	return ps.device.Place(&ps.placing, q)
}

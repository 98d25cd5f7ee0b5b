package engine

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/diagnosis"
	"github.com/shunter-ep/shunter/internal/layout"
	"github.com/shunter-ep/shunter/internal/mem"
	"github.com/shunter-ep/shunter/internal/placement"
	"github.com/shunter-ep/shunter/internal/plan"
)

// Placer names a placement table at a fixed address on the device. A group can
// have many, such as one per layer. All ranks number them alike, from 1.
type Placer int64

// placers are a group's tables. The group's mu guards them.
type placers struct {
	all  map[Placer]*placer
	last Placer
	lost []bool
	// placing is kept so that Place allocates nothing.
	placing layout.Placing
}

func (ps *placers) put(number Placer, p *placer) {
	if ps.all == nil {
		ps.all = map[Placer]*placer{}
	}
	ps.all[number] = p
}

type placer struct {
	table        *placement.Table
	seatsPerRank int
	forks        mem.Span
}

var errNoPlacer = errors.New("its placer was freed, or belongs to another group")

const callInstall = "the installation of a placement table"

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
func (g *Group) Install(ctx context.Context, in Installation) (Placer, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return 0, ErrClosed
	}
	if g.failure != nil {
		return 0, g.failure
	}
	p, reason := g.preparePlacer(&in)
	err := g.agreeOnTable(ctx, in.Placer, p, reason)
	if err == nil {
		// A device that cannot copy has failed for good, so there is nothing to undo.
		err = g.agreeIn(ctx, callInstall, g.writeForks(p))
	}
	switch {
	case err != nil && in.Placer == 0 && p != nil:
		return 0, errors.Join(err, g.Free(p.forks))
	case err != nil:
		return 0, err
	case in.Placer == 0:
		g.placers.last++
		in.Placer = g.placers.last
	}
	g.placers.put(in.Placer, p)
	return in.Placer, nil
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
		p.seatsPerRank, p.forks = old.seatsPerRank, old.forks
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

// tableOffer is what a rank means to install.
type tableOffer struct {
	Reason       string
	Placer       Placer
	SeatsPerRank int
	Digest       string
}

// agreeOnTable gives all ranks the same error, unless all offer the same.
func (g *Group) agreeOnTable(ctx context.Context, number Placer, p *placer, reason error) error {
	mine := tableOffer{Placer: number}
	if reason != nil {
		mine.Reason = reason.Error()
	} else {
		mine.SeatsPerRank, mine.Digest = p.seatsPerRank, fmt.Sprintf("%x", sha256.Sum256(p.table.Encode()))
	}
	if err := g.agreeIn(ctx, callInstall, nil); err != nil {
		return err
	}
	message, _ := json.Marshal(mine) // Nothing in an offer can fail to encode.
	messages, err := g.member.AllGather(ctx, message)
	if err != nil {
		return err
	}
	var ranks []int
	offers := make([]tableOffer, len(messages))
	for rank, message := range messages {
		if message == nil {
			continue // The rank was lost.
		}
		if json.Unmarshal(message, &offers[rank]) != nil || offers[rank] == (tableOffer{}) {
			offers[rank].Reason = "it is in another call"
		}
		if why := offers[rank].Reason; why != "" {
			return tableError(CauseRefused, []int{rank}, fmt.Sprintf("%s refused the placement table: %s", g.name(rank), why))
		}
		ranks = append(ranks, rank)
	}
	return g.compareOffers(offers, ranks)
}

// compareOffers blames those of the ranks whose offer is not the most common one.
func (g *Group) compareOffers(offers []tableOffer, ranks []int) error {
	votes, usual := map[tableOffer]int{}, ranks[0]
	for _, rank := range ranks {
		if votes[offers[rank]]++; votes[offers[rank]] > votes[offers[usual]] {
			usual = rank
		}
	}
	var odd []int
	for _, rank := range ranks {
		if offers[rank] != offers[usual] {
			odd = append(odd, rank)
		}
	}
	if odd == nil {
		return nil
	}
	what := "holds another placement table"
	if first := offers[odd[0]]; first.Placer != offers[usual].Placer {
		what = "gives its table to another placer"
	} else if first.Digest == offers[usual].Digest {
		what = "asks for another number of seats"
	}
	return tableError(diagnosis.CauseMismatch, odd, fmt.Sprintf("%s %s than %s; give all ranks the same", g.name(odd[0]), what, g.name(usual)))
}

func tableError(cause diagnosis.Cause, ranks []int, message string) error {
	return &Error{Cause: cause, Ranks: ranks, message: message + " (no table has changed)", causes: []error{ErrRefused}}
}

func (g *Group) writeForks(p *placer) error {
	view := placement.View{Rank: g.Rank(), SeatsPerRank: p.seatsPerRank, Nodes: g.Topology().Node, Lost: g.placers.lost}
	forks := mem.Bytes(p.table.Forks(view))
	return mem.Pinned(forks, func(host mem.Addr) error { return g.device.Copy(p.forks.Addr, host, int64(len(forks))) })
}

// replan rewrites every table, so that the copies on living ranks take over from
// those on lost ones. Later tables are treated alike. The caller holds mu, and no
// Place is running.
func (g *Group) replan(lost []bool) error {
	g.placers.lost = append([]bool(nil), lost...)
	for _, p := range g.placers.all {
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
	delete(g.placers.all, number)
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
// ranks. It is not collective, and a graph can capture it.
func (g *Group) Place(a *Placing, q device.Queue) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return ErrClosed
	}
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

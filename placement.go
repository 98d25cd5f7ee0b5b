package shunter

import (
	"context"
	"errors"
	"fmt"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/placementfile"
	"github.com/shunter-ep/shunter/internal/protocol/placement"
)

// Placement is a table that puts each expert on one or more ranks.
type Placement struct {
	Experts int
	// Ranks lists the experts of each rank, in the order of its seats.
	Ranks [][]int
	// Shares has the shape of Ranks. An expert's copies get its tokens in proportion
	// to their shares, which are from 1 to 1,000,000. If it is nil, all are equal.
	Shares [][]int
}

// PlacementArgs are the arguments of PlanPlacement.
type PlacementArgs struct {
	// Counts has the measured load of each expert, in any unit.
	Counts []int64
	// Replicas is the number of extra copies in all.
	Ranks, Replicas int
	// Nodes, if given, has the node of each rank, from 0. An expert's copies are then
	// spread over the nodes.
	Nodes []int
}

// PlanPlacement returns a table that evens out the ranks' load, with as few seats per
// rank as hold all copies. The same arguments give the same table on every machine.
func PlanPlacement(a PlacementArgs) (*Placement, error) {
	t, err := placement.Plan(placement.Request(a))
	return (*Placement)(t), public(err)
}

// ReadPlacement loads a file with one table, which Write or the command "shunter place" made.
func ReadPlacement(path string) (*Placement, error) {
	t, err := placementfile.Read(path)
	return (*Placement)(t), public(err)
}

// ReadPlacements loads a table for each of a model's layers, under the layer's number. The
// file is Shunter's, SGLang's or vllm-ascend's. Only SGLang's needs the number of ranks.
func ReadPlacements(path string, ranks int) (map[int]*Placement, error) {
	m, err := placementfile.ReadModel(path, ranks)
	if err != nil {
		return nil, public(err)
	}
	tables := map[int]*Placement{}
	for _, layer := range m.Layers {
		tables[layer.ID] = (*Placement)(layer.Merged())
	}
	return tables, nil
}

// Write checks the table, and saves it whole or not at all.
func (p *Placement) Write(path string) error {
	return public(placementfile.Write(path, (*placement.Table)(p)))
}

// Placer keeps a placement table at a fixed address on the rank's device, and turns experts'
// ids into seats. A seat is the place of one copy of an expert on one rank; other libraries
// call it a physical expert. With S seats per rank, seat i of rank r has the number r*S + i. A
// plan takes the seats as its experts.
type Placer struct {
	group  *Group
	number engine.Placer
	seats  int
}

// NewPlacer is collective, and needs the same arguments on all ranks. seatsPerRank
// leaves room for later tables; 0 is just enough for this one. A group can have many
// placers, such as one per layer.
func (g *Group) NewPlacer(ctx context.Context, p *Placement, seatsPerRank int) (*Placer, error) {
	number, err := g.install(ctx, engine.Installation{SeatsPerRank: seatsPerRank}, p)
	if err != nil {
		return nil, err
	}
	return &Placer{group: g, number: number, seats: g.Size() * max(seatsPerRank, (*placement.Table)(p).SeatsPerRank())}, nil
}

// Placers returns the group's placers that this rank has not freed, the oldest first.
// It is not collective. A rank that comes into a running group gets from it those that
// the others made in its absence.
func (g *Group) Placers() (placers []*Placer) {
	for _, number := range g.engine.Placers() {
		if table, seatsPerRank := g.engine.Table(number); table != nil {
			placers = append(placers, &Placer{group: g, number: number, seats: g.Size() * seatsPerRank})
		}
	}
	return placers
}

func (g *Group) install(ctx context.Context, in engine.Installation, p *Placement) (engine.Placer, error) {
	if p == nil {
		in.Reason = errors.New("it is nil")
	} else {
		in.Table = (*placement.Table)(p).Encode()
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	number, err := g.engine.Install(ctx, in)
	return number, public(err)
}

// Seats returns the seats of all ranks, which a plan takes as its Experts. It never changes.
func (p *Placer) Seats() int { return p.seats }

// Placement returns a copy of the table in force, or nil if the placer was freed. A
// recovery gives all ranks the same, so a rank that was lost may find a new one.
func (p *Placer) Placement() *Placement {
	text, _ := p.group.engine.Table(p.number)
	table, err := placement.Decode(text)
	if err != nil {
		return nil
	}
	return (*Placement)(table)
}

// Swap is collective, and replaces the table for later calls and replays of graphs.
// Calls of Place on a Stream of the caller's must have ended. If any rank's table is
// unsound or does not fit, or the ranks' tables differ, all get ErrRefused and keep
// the old one. After ErrBroken, the recovery leaves all ranks with the old table or all
// with the new, and it is safe to repeat the call.
func (p *Placer) Swap(ctx context.Context, next *Placement) error {
	_, err := p.group.install(ctx, engine.Installation{Placer: p.number}, next)
	return err
}

// PlaceArgs are the arguments of Place.
type PlaceArgs struct {
	Tokens, TopK int
	// IDs has TopK int64 values per token, and Out gets as many. They may be the same.
	IDs, Out Buffer
	Stream   Stream
}

// Place gives each id the seat of one of its expert's copies. It is not collective. An
// id of -1 stays, and one out of range gives a seat out of range, which a plan refuses.
func (p *Placer) Place(ctx context.Context, a PlaceArgs) error {
	g := p.group
	c := g.begin()
	defer g.end()
	placing := engine.Placing{Placer: p.number, Tokens: a.Tokens, TopK: a.TopK, IDs: c.use("IDs", &a.IDs), Out: c.use("Out", &a.Out)}
	if c.reason != nil {
		return fmt.Errorf("shunter: cannot place the ids: %w", c.reason)
	}
	return g.result(ctx, a.Stream, g.engine.Place(&placing, g.queue(a.Stream)))
}

// Free releases the table, which no queued call or graph may use any more. It is not
// collective, and does nothing the second time or after Close.
func (p *Placer) Free() error { return public(p.group.engine.FreePlacer(p.number)) }

package conformance

import (
	"math/rand/v2"
	"slices"
	"sync"

	"github.com/shunter-ep/shunter/internal/command/support/workload"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/verify/reference"
)

// exchange describes a plan, and the dispatches and combines that use it. Every
// rank derives all inputs of all ranks from it.
type exchange struct {
	Seed uint64
	// Tokens is the most on any rank, and Spread says how many the others have.
	Tokens        int
	Spread        spread `json:",omitzero"`
	Experts, TopK int
	// These are as in workload.Routing, whose groups are the nodes.
	Skew, Dropped, Repeated float64 `json:",omitzero"`
	NodesPerToken           int     `json:",omitzero"`

	ByRoutingMap, GivenCounts, ByExpert bool      `json:",omitzero"`
	Align                               int       `json:",omitzero"`
	Tree                                plan.Tree `json:",omitzero"`
	// MapBeside gives the ids a routing map and counts, and in place of -1 choices that the routing map leaves out.
	MapBeside bool `json:",omitzero"`
	// Capped states a cap under exact sizing too. Strided fixes the stride between
	// experts, and Tight gives each output only the rows that it needs.
	Capacity, Capped, Strided, Tight bool `json:",omitzero"`
	// Slack is added to the cap and to the stride.
	Slack int `json:",omitzero"`
	// Truncates gives each output Room rows, and drops the others.
	Truncates bool `json:",omitzero"`
	Room      int  `json:",omitzero"`

	RowBytes                           int
	ScaleWords                         int         `json:",omitzero"`
	Cast                               layout.Cast `json:",omitzero"`
	InScales, OutScales                scaleOrder  `json:",omitzero"`
	Weighted, KeepWeights, ZeroPadding bool        `json:",omitzero"`
	// Sparing leaves out a random half of the optional outputs.
	Sparing bool `json:",omitzero"`

	Hidden int
	// Element is the type of the rows that are combined.
	Element layout.Element `json:",omitzero"`
	// Weigh has the combine apply weights, where the tree wants them.
	Weigh, SumsWeights, OwnWeights bool `json:",omitzero"`
	// IDsAgain gives the combine the ids again, of which some have become -1.
	IDsAgain bool `json:",omitzero"`
	// Signalled gives the combine input signals for blocks of BlockRows rows, which are raised beforehand.
	Signalled bool `json:",omitzero"`
	BlockRows int  `json:",omitzero"`
	// Biases has a bit for each of the two.
	Biases int `json:",omitzero"`

	SharedOut, SharedIn bool `json:",omitzero"`
	// Unaligned gives buffers no more than the alignment that they need.
	Unaligned    bool   `json:",omitzero"`
	Values       values `json:",omitzero"`
	SMs          int    `json:",omitzero"`
	SecondStream bool   `json:",omitzero"`

	// lost is filled in by a rank.
	lost layout.RankSet
}

// sumBytes returns the size of a row that is combined.
func (x exchange) sumBytes() int { return x.Hidden * int(x.Element.Bytes()) }

type spread string

const (
	equal     spread = ""
	uneven    spread = "uneven"
	someEmpty spread = "some empty"
	oneSender spread = "one sender"
	// lastEmpty leaves out the same rank whatever the seed, as a graph must.
	lastEmpty spread = "last empty"
	// someIdle gives all ranks all tokens, but some of them only ids of -1.
	someIdle spread = "some idle"
)

type scaleOrder string

const (
	rowMajor    scaleOrder = ""
	padded      scaleOrder = "padded"
	columnMajor scaleOrder = "column-major"
	swizzled    scaleOrder = "swizzled"
)

// routing is the reference's view of an exchange, with the cap that suits it.
type routing struct {
	reference.Layer
	cap int
	// truncated has the source, the token and the choice of each row that is dropped.
	truncated map[[3]int]bool
}

// layers lets the ranks of one process share routings, whose cost would otherwise
// grow with the square of their number.
type layers struct {
	mu    sync.Mutex
	known map[exchange]*routing
}

func (l *layers) get(x exchange, nodeOf []int) *routing {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.known == nil || len(l.known) > 64 {
		l.known = map[exchange]*routing{}
	}
	if l.known[x] == nil {
		l.known[x] = x.route(nodeOf)
	}
	return l.known[x]
}

func (x *exchange) route(nodeOf []int) *routing {
	ranks := len(nodeOf)
	l := &routing{Layer: reference.Layer{
		Ranks: ranks, Experts: x.Experts, TopK: x.TopK, NodeOf: nodeOf,
		ByExpert: x.ByExpert, Align: x.Align, Tree: reference.Tree(x.Tree), Truncates: x.Truncates, Room: x.Room,
	}, truncated: map[[3]int]bool{}}
	for rank := range ranks {
		if x.lost.Has(rank) {
			l.Lost = append(l.Lost, rank)
		}
	}
	choose := workload.Routing{
		Seed: x.Seed, Experts: x.Experts, TopK: x.TopK, Skew: x.Skew, Dropped: x.Dropped, Repeated: x.Repeated,
		Groups: slices.Max(nodeOf) + 1, GroupsPerToken: x.NodesPerToken,
	}
	random := rand.New(rand.NewPCG(x.Seed, 1))
	busiest := random.IntN(ranks)
	for rank := range ranks {
		tokens, idle := x.Tokens, rank != busiest && random.IntN(2) == 0
		switch {
		case x.Spread == lastEmpty && rank == ranks-1:
			tokens = 0
		case rank == busiest:
		case x.Spread == uneven:
			tokens = random.IntN(tokens + 1)
		case x.Spread == oneSender, x.Spread == someEmpty && idle:
			tokens = 0
		}
		l.IDs = append(l.IDs, choose.IDs(rank, tokens))
		if x.Spread == someIdle && idle {
			fill(l.IDs[rank], -1)
		}
	}
	if x.Capacity || x.Capped {
		l.cap = max(x.Tokens+x.Slack, 1)
	}
	if x.Strided {
		for rank := range ranks {
			l.cap = max(l.cap, int(slices.Max(l.DispatchLayout(rank, 1).ExpertCounts)))
		}
		l.ExpertStride = ranks*l.cap + x.Slack
	}
	if x.ByRoutingMap {
		l.useMaps(x.GivenCounts, random)
	}
	for rank := 0; x.Truncates && rank < ranks; rank++ {
		for _, row := range l.Place(rank).Dropped {
			l.truncated[[3]int{row.Source, row.Token, row.Choice}] = true
		}
	}
	return l
}

// useMaps replaces the ids with routing maps, in which any byte but 0 means yes.
func (l *routing) useMaps(withCounts bool, random *rand.Rand) {
	var routingMaps [][]byte
	for rank := range l.Ranks {
		counted := l.DispatchLayout(rank, 1)
		for i := range counted.RoutingMap {
			counted.RoutingMap[i] <<= random.IntN(8)
		}
		if routingMaps = append(routingMaps, counted.RoutingMap); withCounts {
			l.GivenCounts = append(l.GivenCounts, counted.ExpertCounts)
		}
	}
	if l.RoutingMaps, l.IDs = routingMaps, nil; !withCounts {
		l.Experts *= random.IntN(2)
	}
}

// values says what the rows hold.
type values string

const (
	ordinary values = ""
	// cancelling has huge values of both signs, so that the order of a sum shows.
	cancelling values = "cancelling"
	tiny       values = "tiny"
	special    values = "special"
	// These three hold every BF16 value: in order, in order after a 448 that leads
	// each block, and scattered.
	everyInOrder   values = "every value"
	everyAnchored  values = "every value, anchored"
	everyScattered values = "every value, scattered"
)

var (
	pool = sync.OnceValue(func() *workload.Rows { return workload.NewRows(1, layout.MaxRowBytes/2) })
	// specials has zeros, infinities, NaNs, and the least and largest magnitudes.
	specials     = []uint16{0, 0x8000, 0x7F80, 0xFF80, 0x7FC0, 0xFF81, 1, 0x8001, 0x7F7F, 0xFF7F, 0x0080}
	fp16Specials = []uint16{0, 0x8000, 0x7C00, 0xFC00, 0x7E00, 0xFC01, 1, 0x8001, 0x7BFF, 0xFBFF, 0x0400}
)

// as is of for a row of any type. An ordinary row serves as it is: as FP16 its magnitudes
// are from 1 up to 2, and as FP32 every other word extends the mantissa of the next.
func (v values) as(e layout.Element, row []uint16) []uint16 {
	if e != layout.ElementFP16 || v != cancelling && v != special {
		return v.of(row, 0)
	}
	changed := slices.Clone(row)
	for i, x := range row {
		if v == cancelling {
			changed[i] = [2]uint16{x&0x83FF | 4<<10, x&0x8000 | 29<<10}[x&1]
		} else if x%64 == 0 {
			changed[i] = fp16Specials[int(x/64)%len(fp16Specials)]
		}
	}
	return changed
}

// of turns an ordinary row into one of this kind. The n-th rows of the kinds that
// hold every value go on where the rows before them ended.
func (v values) of(row []uint16, n int) []uint16 {
	if v == ordinary {
		return row
	}
	change := map[values]func(x uint16, i int) uint16{
		cancelling: func(x uint16, _ int) uint16 {
			return [2]uint16{x, x&0x8000 | (127+24)<<7}[x&1]
		},
		tiny: func(x uint16, _ int) uint16 { return x & [2]uint16{0x81FF, 0x8003}[x&1] },
		special: func(x uint16, _ int) uint16 {
			if x%64 == 0 {
				return specials[int(x/64)%len(specials)]
			}
			return x
		},
		everyInOrder:   func(_ uint16, i int) uint16 { return uint16(i) },
		everyScattered: func(_ uint16, i int) uint16 { return uint16(i * 40503) },
		everyAnchored: func(_ uint16, i int) uint16 {
			if i%128 == 0 {
				return 0x43E0
			}
			return uint16(i - i/128)
		},
	}[v]
	changed := make([]uint16, len(row))
	for i, x := range row {
		changed[i] = change(x, n*len(row)+i)
	}
	return changed
}

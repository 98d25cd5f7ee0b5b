package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// Combine holds the arguments of a combine. Hidden, Element, Shared, Weighted, SumsWeights
// and Split must agree on all ranks. The zero Span leaves the ids, a weight or a bias out.
type Combine struct {
	// In has a row of Hidden values where the dispatch put one, and Out gets one
	// per token. Both are of type Element, which is BF16, FP16 or FP32.
	In, Out mem.Span
	Hidden  int
	Element layout.Element
	// Shared is the buffer that holds In, if one does.
	Shared *Shared

	// RowWeights has a float32 per row by expert, as a dispatch delivers them.
	// Each rank applies them in its own sum, so the plan's tree must have those.
	RowWeights mem.Span
	// Weights has a float32 per token and choice. Its source rank applies them, so the
	// plan's tree must return a row per choice.
	Weights mem.Span
	// Weighted says that the caller gives either kind of weights, which the spans of a rank
	// without rows or tokens cannot show. The ranks only compare it.
	Weighted bool
	// IDs may give the ids of the dispatch again, if the tree returns a row per choice.
	// A choice whose id has become -1 is left out of the sum, whatever its weight and
	// its row. Any other change is refused. Both halves read them.
	IDs mem.Span
	// Biases are rows like Out, from which the sums start.
	Biases [2]mem.Span
	// Addends, if not 0, leaves the last sum of a split call to the caller, whose biases may
	// not be ready when the receive half runs. Out then has Addends blocks of one row per
	// token. Block i has each token's addend number i, or zeros if the token has fewer.
	// SumInstead cancels this.
	Addends int

	// SumsWeights also sums WeightsIn, which is shaped as a dispatch's OutWeights, into
	// WeightsOut, with a float32 per token and choice. By rank, OwnWeights takes each
	// choice's value from its own rank alone.
	SumsWeights, OwnWeights bool
	WeightsIn, WeightsOut   mem.Span

	// Signals, if given, say which rows of In are finished, so the call may start before all are.
	Signals InputSignals

	// Waited gets an int64 per rank added: the nanoseconds spent waiting for it.
	Waited mem.Span

	// Split leaves the receive half to Receive. In, RowWeights and WeightsIn are
	// free once the send half has run.
	Split bool
}

// InputSignals are words that another kernel or thread raises as it finishes the rows of a combine's
// input. The plan must have a fixed stride between experts, and late weights. Waiting for a signal has the
// group's deadline, after which the group is broken.
type InputSignals struct {
	// Words has, for each local expert, a word for each BlockRows rows of its stride. If BlockRows
	// is 0, it has one. Only the words of blocks that have rows are awaited.
	Words     mem.Span
	BlockRows int
	// Value is what a word shows once its rows are finished.
	Value uint32
	// SMs, if not 0, is the most that the call takes while it waits for them.
	SMs int
}

func (s *InputSignals) bind(m *Combine, c *call, args *checker) {
	signature := c.Signature()
	switch stride := int(signature.ExpertStride); {
	case s.Words == mem.Span{}:
	case stride == 0 || signature.Has(layout.SumRanks) || m.SumsWeights || m.Shared != nil:
		args.fail(errors.New("signals need a fixed stride between experts, late weights and rows in ordinary memory, with no values to sum beside them"))
	case s.BlockRows < 0 || s.SMs < 0:
		args.fail(fmt.Errorf("its signals have blocks of %d rows and %d SMs, but neither may be negative", s.BlockRows, s.SMs))
	default:
		block := min(cmp.Or(s.BlockRows, stride), stride)
		words := (stride + block - 1) / block
		c.InputSignals = layout.InputSignals{
			Words: array[uint32](args, "the signals", s.Words, int64(words)*int64(c.Plan.LocalExperts)),
			Value: s.Value, BlockRows: int32(block), ExpertWords: int32(words), SMs: int32(min(s.SMs, math.MaxInt32)),
		}
	}
}

// Combine is collective, and sums the experts' rows for each of this rank's tokens.
func (g *Group) Combine(ctx context.Context, p *Plan, m *Combine, q device.Queue) (Sent, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	c, err := g.calls.begin(ctx, q)
	if err != nil {
		return Sent{}, err
	}
	g.shrink.uncombined = max(g.shrink.uncombined-1, 0)
	var args checker
	request := p.bind(g, c, layout.KindCombine, &args)
	if args.err == nil {
		request.Split = m.Split
		args.fail(m.check(p, c.Signature()))
	}
	if args.err == nil {
		m.bind(g, c, &args)
	}
	return g.calls.send(ctx, c, request, args.err)
}

func (m *Combine) check(p *Plan, signature *layout.Signature) error {
	none, most := mem.Span{}, layout.MaxRowBytes/int(m.Element.Bytes())
	switch {
	case !p.routed:
		return errors.New("its plan has not been dispatched")
	case m.Element > layout.ElementFP32:
		return fmt.Errorf("it cannot sum rows of %s, but only of BF16, FP16 or FP32", elementName(m.Element))
	case m.Hidden < 1 || m.Hidden > most:
		return fmt.Errorf("the hidden size is %d, but must be from 1 to %d", m.Hidden, most)
	case !signature.Has(layout.ByExpert) && (m.Weights != none || m.RowWeights != none):
		return errors.New("a row by rank stands for several choices, so it cannot be weighted; weight the rows before the combine")
	case signature.Has(layout.SumRanks) && m.Weights != none:
		return errors.New("its plan sums at the experts' ranks, which need the rows' weights; send those with the dispatch, or plan for late weights")
	case !signature.Has(layout.SumRanks) && m.RowWeights != none:
		return errors.New("its plan is for late weights, which are given per token and choice, not per row")
	case signature.Has(layout.SumRanks) && m.IDs != none:
		return errors.New("its plan sums at the experts' ranks, so it takes no ids; choices can only be dropped with late weights")
	case signature.Has(layout.ByRoutingMap) && m.SumsWeights:
		return errors.New("a plan that is made from a routing map has no choices to sum values for")
	case m.Addends != 0 && (!m.Split || m.Weights != none || m.Biases != [2]mem.Span{} || m.Element != layout.ElementBF16):
		return errors.New("only a split call on BF16 without late weights and biases can keep its addends")
	case m.Addends != 0 && (m.Addends < mostAddends(p.group, signature) || m.Addends > layout.MaxTopK):
		return fmt.Errorf("it has room for %d addends, but needs from %d to %d", m.Addends, mostAddends(p.group, signature), layout.MaxTopK)
	}
	return nil
}

// mostAddends returns the number of addends that the last sum of a token can have.
func mostAddends(g *Group, signature *layout.Signature) int {
	switch topK := int(signature.TopK); {
	case signature.Has(layout.SumRanks) && signature.Has(layout.SumNodes):
		return min(topK, int(g.heap.tables.Nodes))
	case signature.Has(layout.SumRanks):
		return min(topK, g.Size())
	default:
		return topK
	}
}

// SumInstead has a combine that would keep its addends add them to the biases, into
// out. It reports false, and changes nothing, if the receive half has been started.
func (g *Group) SumInstead(serial uint64, out mem.Span, biases [2]mem.Span) (bool, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	c := &g.calls.latest[serial%2]
	if c.Serial != serial || !c.pending || c.Addends == 0 {
		return false, nil
	}
	var args checker
	summing := c.Call
	summing.Addends = 0
	if bindSum(&summing, out, biases, &args); args.err == nil {
		c.Call = summing
	}
	return args.err == nil, args.err
}

// bindSum puts the output and the biases in a call, and returns the output's size.
func bindSum(c *layout.Call, out mem.Span, biases [2]mem.Span, args *checker) int64 {
	size := c.Signature().Element.Bytes()
	bytes := int64(c.Plan.Tokens) * int64(c.Signature().RowBytes) * int64(max(c.Addends, 1))
	c.Out = args.span("the output rows", out, bytes, size)
	for i, bias := range biases {
		if bias != (mem.Span{}) {
			c.Biases[i] = args.span("the bias", bias, bytes, size)
		}
	}
	return bytes
}

func (m *Combine) bind(g *Group, c *call, args *checker) {
	signature, size := c.Signature(), m.Element.Bytes()
	bytes := size * int64(m.Hidden)
	inBytes := c.Plan.MaxRows * bytes
	choices := int64(c.Plan.Tokens) * int64(signature.TopK)
	c.Hidden, signature.RowBytes, signature.Element = int32(m.Hidden), int32(bytes), m.Element
	signature.Flags |= layout.Weighted.If(m.Weighted)
	c.In = args.span("the experts' rows", m.In, inBytes, size)
	c.Addends = int32(m.Addends)
	outBytes := bindSum(&c.Call, m.Out, m.Biases, args)
	args.apart(c.In, c.Out, inBytes, outBytes)
	c.RowWeights = optional[float32](args, "the rows' weights", m.RowWeights, c.Plan.MaxRows)
	c.Weights = optional[float32](args, "the weights", m.Weights, choices)
	c.IDs = optional[int64](args, "the ids", m.IDs, choices)
	c.Waited = optional[int64](args, "the waiting times", m.Waited, int64(g.Size()))
	m.Signals.bind(m, c, args)
	if m.SumsWeights {
		signature.Flags |= layout.SumsWeights
		c.Options = layout.OwnWeights.If(m.OwnWeights)
		c.WeightsIn = array[float32](args, "the values to sum", m.WeightsIn, rowValues(c))
		c.WeightsOut = array[float32](args, "the summed values", m.WeightsOut, choices)
	}
	// The shared buffer is not used in two cases. Reading each expert's row where it lies
	// would move more bytes between ranks than sending their sum does. Weights to be summed
	// lie in ordinary memory.
	summed := signature.Has(layout.ByExpert) && signature.Has(layout.SumRanks)
	if m.Shared != nil && !summed && !m.SumsWeights {
		g.shared.bind(c, m.Shared, args)
		c.Header.Fixed.RowsAt = args.within("the experts' rows", m.Shared, c.In, inBytes)
	}
}

package soak

import (
	"slices"

	"github.com/shunter-ep/shunter/internal/command/support/workload"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/verify/reference"
)

// iteration is one rank's part in an iteration: its buffers, and what they must hold.
//
// The experts' outputs are made up too, not computed from the rows that arrive.
// So the inputs of both calls can go to the device at once.
type iteration struct {
	*iterationSpec
	place        *reference.Placement
	self, tokens int
	// rows is the room in the dispatch's output.
	rows int
	// values gives the rows of the iteration, and scales their scales.
	values, scales *workload.Rows

	dispatch engine.Dispatch
	combine  engine.Combine
	sum      reference.Combine
	// sumWords is the length of the combine's rows, in 16-bit words.
	sumWords int

	out, outScales, ids, weights, origins buffer
	counts, expertEnds, sourceEnds        buffer
	sums, weightSums                      buffer
}

// newIteration lays out the buffers in the arena, and fills the inputs.
func newIteration(x *iterationSpec, self int, place *reference.Placement, pool *workload.Rows, a *arena) *iteration {
	t := &iteration{
		iterationSpec: x, place: place, self: self, tokens: x.Tokens(self), rows: max(place.Size, x.shape.MaxRows),
		values: pool.With(x.seed, x.hidden), scales: pool.With(^x.seed, 2*scaleWords(x.hidden)),
	}
	t.dispatchInputs(a)
	t.combineInputs(a)
	t.outputs(a)
	return t
}

func (t *iteration) dispatchInputs(a *arena) {
	d := &t.dispatch
	*d = engine.Dispatch{
		Route: t.shape.Capacity && !t.reused, RowBytes: 2 * t.hidden, Cast: t.cast,
		Weighted: t.weighted, KeepWeights: t.keepWeights, ZeroPadding: t.zeroPadding, Split: t.split,
	}
	if t.fp8 {
		d.RowBytes, d.ScaleWords = t.hidden, scaleWords(t.hidden)
	}
	if t.cast == layout.CastNVFP4 {
		d.GlobalScale = constant(a, []float32{workload.GlobalScale})
	}
	if t.shape.ByRoutingMap {
		d.Routing = engine.Routing{Map: constant(a, t.RoutingMaps[t.self]), ExpertCounts: constant(a, t.GivenCounts[t.self])}
	} else {
		d.Routing.IDs = constant(a, t.IDs[t.self])
	}
	in, scales := a.input(t.tokens, d.RowBytes), a.input(t.tokens, 4*d.ScaleWords)
	for token := range t.tokens {
		row, words := t.sent(t.self, token)
		copy(in.image[token*in.rowBytes:], row)
		copy(scales.image[token*scales.rowBytes:], words)
	}
	d.In, d.InScales.Span = in.Span, scales.Span
	if t.weighted {
		d.Weights = constant(a, workload.Weights(t.seed, t.self, t.tokens, t.TopK))
	}
}

// constant returns an input that holds the values.
func constant[T any](a *arena, values []T) mem.Span {
	b := a.input(len(values), int(mem.SizeOf[T]()))
	copy(b.image, mem.Bytes(values))
	return b.Span
}

// sent returns the row and the scales that a source puts into the dispatch.
func (t *iteration) sent(source, token int) (row, scales []byte) {
	return mem.Bytes(t.values.Token(source, token))[:t.dispatch.RowBytes], mem.Bytes(t.scales.Token(source, token))[:4*t.dispatch.ScaleWords]
}

func (t *iteration) combineInputs(a *arena) {
	// Rows of FP32 have half the values, so that no type needs more memory than BF16.
	m, element := &t.combine, reference.Element(t.element)
	*m = engine.Combine{Hidden: t.hidden / element.Words(), Element: t.element, Weighted: t.weigh, SumsWeights: t.sumsWeights, Split: t.split}
	t.sum = reference.Combine{Layer: &t.Layer, Rank: t.self, Hidden: m.Hidden, Element: element}
	t.sumWords = m.Hidden * element.Words()
	t.sum.Row = func(token, rank, choice int) []uint16 { return t.values.Output(t.self, token, rank, choice) }

	in, weights, weightSums := a.input(t.rows, 2*t.sumWords), buffer{}, buffer{}
	if t.weigh && t.Tree.Ranks {
		weights = a.input(t.rows, 4)
	}
	if t.sumsWeights {
		weightSums = a.input(t.rows, 4*t.rowValues())
	}
	for _, row := range t.place.Rows {
		copy(view[uint16](in)[row.At*t.sumWords:][:t.sumWords], t.values.Output(row.Source, row.Token, t.self, row.Choice))
		if weights.Bytes > 0 {
			view[float32](weights)[row.At] = workload.Weight(t.seed, row.Source, row.Token, row.Choice)
		}
		for i := range weightSums.rowBytes / 4 {
			view[float32](weightSums)[row.At*t.rowValues()+i] = workload.SummedWeight(t.seed, row.Source, row.Token, t.self, max(i, row.Choice))
		}
	}
	m.In, m.RowWeights, m.WeightsIn = in.Span, weights.Span, weightSums.Span

	if t.weigh {
		t.sum.Weights = workload.Weights(t.seed, t.self, t.tokens, t.TopK)
	}
	if t.weigh && !t.Tree.Ranks {
		m.Weights = constant(a, t.sum.Weights)
	}
	if t.drops {
		t.sum.IDs = slices.Clone(t.IDs[t.self])
		for i, chance := range workload.Weights(^t.seed, t.self, t.tokens, t.TopK) {
			if chance < 0.25 {
				t.sum.IDs[i] = -1
			}
		}
		m.IDs = constant(a, t.sum.IDs)
	}
	if t.signalled {
		m.Signals = engine.InputSignals{Words: constant(a, slices.Repeat([]uint32{1}, len(t.place.Counts))), Value: 1, SMs: t.sms}
	}
	if t.bias {
		row := func(token int) []uint16 { return t.values.Bias(0, t.self, token) }
		bias := a.input(t.tokens, 2*t.sumWords)
		for token := range t.tokens {
			copy(view[uint16](bias)[token*t.sumWords:][:t.sumWords], row(token))
		}
		m.Biases[0], t.sum.Biases = bias.Span, append(t.sum.Biases, row)
	}
}

// outputs lays out those of the dispatch first, so that a report names the
// earlier call.
func (t *iteration) outputs(a *arena) {
	d, local := &t.dispatch, len(t.place.Counts)
	rowBytes, words := d.RowBytes, d.ScaleWords
	if t.cast != layout.CastNone {
		rowBytes, words = layout.Formats[t.cast].RowBytes(t.hidden), layout.Formats[t.cast].ScaleWords(t.hidden)
	}
	t.counts, t.expertEnds = a.output("the dispatch's counts", local, 4), a.output("the dispatch's ends of experts", local, 4)
	t.sourceEnds, t.origins = a.output("the dispatch's ends of sources", t.Ranks, 4), a.output("the dispatch's origins", t.rows, 4)
	t.out, t.outScales = a.output("the dispatch's rows", t.rows, rowBytes), a.output("the dispatch's scales", t.rows, 4*words)
	if !t.shape.ByRoutingMap && !t.ByExpert {
		t.ids = a.output("the dispatch's ids", t.rows, 8*t.TopK)
	}
	if t.weighted {
		t.weights = a.output("the dispatch's weights", t.rows, 4*t.rowValues())
	}
	d.Counts, d.ExpertEnds, d.SourceEnds, d.Origins = t.counts.Span, t.expertEnds.Span, t.sourceEnds.Span, t.origins.Span
	d.Out, d.OutScales.Span, d.OutIDs, d.OutWeights = t.out.Span, t.outScales.Span, t.ids.Span, t.weights.Span

	if t.sums = a.output("the combine's rows", t.tokens, 2*t.sumWords); t.sumsWeights {
		t.weightSums = a.output("the combine's sums of weights", t.tokens, 4*t.TopK)
	}
	t.combine.Out, t.combine.WeightsOut = t.sums.Span, t.weightSums.Span
}

// expectDispatch puts the dispatch's right results in the image. Rows that no
// token has must keep their poison.
func (t *iteration) expectDispatch() {
	copy(view[int32](t.counts), t.place.Counts)
	copy(view[int32](t.expertEnds), t.place.ExpertEnds)
	copy(view[int32](t.sourceEnds), t.place.SourceEnds)
	fill(view[int64](t.ids), -1)
	if t.zeroPadding {
		for _, b := range []buffer{t.out, t.outScales, t.weights} {
			clear(b.image[:t.place.Size*b.rowBytes])
		}
	}
	var data, scales []byte
	var words []uint32
	weights := make([]float32, t.TopK)
	for i, row := range t.place.Rows {
		if last := t.place.Rows[max(i-1, 0)]; i == 0 || last.Source != row.Source || last.Token != row.Token {
			if t.cast == layout.CastNone {
				data, scales = t.sent(row.Source, row.Token)
			} else {
				data, words = workload.Cast(data[:0], words[:0], t.values.Token(row.Source, row.Token), t.cast, workload.GlobalScale)
				scales = mem.Bytes(words)
			}
			for choice := range weights {
				weights[choice] = workload.Weight(t.seed, row.Source, row.Token, choice)
			}
		}
		copy(t.out.image[row.At*t.out.rowBytes:], data)
		copy(t.outScales.image[row.At*t.outScales.rowBytes:], scales)
		view[int32](t.origins)[row.At] = int32(row.Token)
		for choice := range t.ids.rowBytes / 8 {
			view[int64](t.ids)[row.At*t.TopK+choice] = t.place.LocalID(row, choice)
		}
		if t.weighted {
			t.place.Weights(view[float32](t.weights)[row.At*t.rowValues():][:0], row, weights, t.keepWeights)
		}
	}
}

// expectCombine puts the combine's right results in the image.
func (t *iteration) expectCombine() {
	for token := range t.tokens {
		t.sum.Token(view[uint16](t.sums)[token*t.sumWords:], token)
		for choice := range t.weightSums.rowBytes / 4 {
			view[float32](t.weightSums)[token*t.TopK+choice] = t.sum.WeightSum(token, choice, false,
				func(rank int) float32 { return workload.SummedWeight(t.seed, t.self, token, rank, choice) })
		}
	}
}

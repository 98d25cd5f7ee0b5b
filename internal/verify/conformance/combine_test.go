package conformance

import (
	"math"
	"slices"

	"github.com/shunter-ep/shunter/internal/command/support/workload"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/verify/reference"
)

// drops reports whether a source sets an id to -1 between the dispatch and the combine.
// The row and the weight of such a choice are NaN.
func (c *call) drops(source, token, choice int) bool {
	return c.p.IDsAgain && workload.Weight(^c.seed, source, token, choice) < 0.3
}

// output returns what an expert's rank gives back for a source's token.
func (c *call) output(source, token, rank, choice int) []uint16 {
	if c.drops(source, token, choice) {
		return slices.Repeat([]uint16{reference.NaN}, c.p.sumBytes()/2)
	}
	if c.truncated[[3]int{source, token, choice}] {
		return make([]uint16, c.p.sumBytes()/2)
	}
	return c.p.Values.as(c.p.Element, pool().With(c.seed, c.p.sumBytes()/2).Output(source, token, rank, choice))
}

// summedWeight returns the summed weight that goes with an output.
func (c *call) summedWeight(source, token, rank, choice int) float32 {
	if c.truncated[[3]int{source, token, choice}] {
		return 0
	}
	value := workload.SummedWeight(c.seed, source, token, rank, choice)
	if c.p.Values == special && (token+choice)%4 == 0 {
		return reference.Widen(specials[(source+token+rank)%len(specials)])
	}
	return value
}

// newCombine prepares a combine. The rows that no token has stay poisoned.
func (r *rank) newCombine(p *livePlan) *call {
	c := r.newCall(p, "combine")
	c.combine = &engine.Combine{Hidden: p.Hidden, Element: p.Element, Weighted: p.Weigh, SumsWeights: p.SumsWeights, OwnWeights: p.OwnWeights}
	self := r.Rank()
	sum := &reference.Combine{Layer: &c.Layer, Rank: self, Hidden: p.Hidden, Element: reference.Element(p.Element)}
	sum.Row = func(token, rank, choice int) []uint16 { return c.output(self, token, rank, choice) }
	c.expertInputs()
	c.sourceInputs(sum)
	if p.Signalled && p.ExpertStride > 0 && !p.Tree.Ranks && !p.SumsWeights && !p.SharedIn {
		c.addSignals()
	}

	c.out = c.buffer("Out", c.tokens, p.Hidden, int(p.Element.Bytes()))
	var summed *buffer
	if p.SumsWeights {
		summed = c.buffer("WeightsOut", c.tokens, c.TopK, 4)
	}
	c.combine.Out, c.combine.WeightsOut = c.out.span(), summed.span()
	c.succeed = func() {
		for token := range c.tokens {
			sum.Token(view[uint16](c.out)[token*p.sumBytes()/2:], token)
			for choice := 0; p.SumsWeights && choice < c.TopK; choice++ {
				view[float32](summed)[token*c.TopK+choice] = sum.WeightSum(token, choice, p.OwnWeights,
					func(rank int) float32 { return c.summedWeight(self, token, rank, choice) })
			}
		}
	}
	c.poison = func() {
		if p.Element == layout.ElementFP32 {
			fill(view[uint32](c.out), reference.NaN32)
		} else {
			fill(view[uint16](c.out), reference.NaN)
		}
		fill(view[uint32](summed), reference.NaN32)
	}
	return c
}

// expertInputs prepares what the rank gives back for the rows that it received.
func (c *call) expertInputs() {
	p, m, self, rows := c.p, c.combine, c.r.Rank(), c.p.plan.Rows()
	in := c.bufferIn(p.SharedIn, "In", rows, p.Hidden, int(p.Element.Bytes()))
	var weights, summed *buffer
	if p.Weigh && c.Tree.Ranks {
		weights = c.buffer("RowWeights", rows, 1, 4)
	}
	if p.SumsWeights {
		summed = c.buffer("WeightsIn", rows, c.rowValues(), 4)
	}
	for _, row := range c.place.Rows {
		copy(view[uint16](in)[row.At*p.sumBytes()/2:], c.output(row.Source, row.Token, self, row.Choice))
		if weights != nil {
			view[float32](weights)[row.At] = c.weights(row.Source, row.Token)[row.Choice]
		}
		for i := 0; summed != nil && i < c.rowValues(); i++ {
			view[float32](summed)[row.At*c.rowValues()+i] = c.summedWeight(row.Source, row.Token, self, max(i, row.Choice))
		}
	}
	m.In, m.RowWeights, m.WeightsIn = in.span(), weights.span(), summed.span()
	if p.SharedIn {
		m.Shared = c.r.sharedBuffer
	}
	c.early = []*buffer{in, weights, summed}
}

// sourceInputs prepares the ids, the weights and the biases of the rank's own tokens.
func (c *call) sourceInputs(sum *reference.Combine) {
	p, m, self := c.p, c.combine, c.r.Rank()
	for token := 0; p.Weigh && token < c.tokens; token++ {
		sum.Weights = append(sum.Weights, c.weights(self, token)...)
	}
	if p.IDsAgain {
		c.idsAgain = c.buffer("the ids again", c.tokens, c.TopK, 8)
		sum.IDs = slices.Clone(c.IDs[self])
		for i := range sum.IDs {
			if !c.drops(self, i/c.TopK, i%c.TopK) {
				continue
			}
			if sum.IDs[i] = -1; p.Weigh {
				sum.Weights[i] = float32(math.NaN())
			}
		}
		copy(view[int64](c.idsAgain), sum.IDs)
		m.IDs = c.idsAgain.span()
	}
	if p.Weigh && !c.Tree.Ranks {
		weights := c.buffer("Weights", c.tokens, c.TopK, 4)
		copy(view[float32](weights), sum.Weights)
		m.Weights = weights.span()
	}
	for which := range m.Biases {
		if p.Biases>>which&1 == 0 {
			continue
		}
		row := func(token int) []uint16 {
			return p.Values.as(p.Element, pool().With(c.seed, p.sumBytes()/2).Bias(which, self, token))
		}
		bias := c.buffer("a bias", c.tokens, p.Hidden, int(p.Element.Bytes()))
		for token := range c.tokens {
			copy(view[uint16](bias)[token*p.sumBytes()/2:], row(token))
		}
		m.Biases[which], sum.Biases = bias.span(), append(sum.Biases, row)
	}
}

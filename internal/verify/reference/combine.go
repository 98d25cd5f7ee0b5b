package reference

import (
	"cmp"
	"fmt"
	"math"
	"slices"
)

// Combine works out the results of a combine for one rank's tokens. It is not
// safe for concurrent use.
type Combine struct {
	Layer        *Layer
	Rank, Hidden int
	// Element is the type of the rows, the biases, the bracketed sums and the result.
	Element Element
	// Row returns what an expert's rank gives back for one of this rank's tokens.
	// By rank, choice is -1. The result is not used after the next call.
	Row func(token, rank, choice int) []uint16
	// Weights, if not nil, has a weight per token and choice. It needs the layout
	// by expert. The tree says where they are applied.
	Weights []float32
	// IDs, if not nil, has the rank's ids again. The choices that are -1 here are
	// left out of the sum. It needs a tree that has a term for each choice.
	IDs []int64
	// Biases return the rows that a token's sum starts from, in order.
	Biases []func(token int) []uint16

	// sums has a sum for each depth of brackets.
	sums [3][]float32
	// widened is scratch space for a row.
	widened []float32
}

// term is a row, or a bracket around other terms.
type term struct {
	rank, choice int
	inside       []term
}

// terms returns a token's sum as the tree orders and brackets it.
func (c *Combine) terms(token int) []term {
	l := c.Layer
	var rows []term
	for choice := range l.choices() {
		dropped := c.IDs != nil && c.IDs[token*l.TopK+choice] == -1
		if rank := l.target(c.Rank, token, choice); rank >= 0 && !dropped {
			rows = append(rows, term{rank: rank, choice: choice})
		}
	}
	if l.ByExpert && !l.Tree.Ranks && l.Tree.Nodes {
		return c.bracketOtherNodes(token, rows)
	} else if l.ByExpert && !l.Tree.Ranks {
		return rows
	}
	ranks := c.bracket(rows, func(rank int) int { return rank })
	for i := 0; !l.ByExpert && i < len(ranks); i++ {
		ranks[i].inside = nil
	}
	if !l.Tree.Nodes {
		return ranks
	}
	return c.bracket(ranks, l.nodeOf)
}

// bracketOtherNodes puts the rows of each other node, by rank, in the place of the token's
// first choice there, even if that has been left out.
func (c *Combine) bracketOtherNodes(token int, rows []term) (terms []term) {
	l, seen := c.Layer, map[int]bool{}
	for choice := range l.choices() {
		rank := l.target(c.Rank, token, choice)
		if rank < 0 || seen[l.nodeOf(rank)] {
			continue
		}
		others := func(t term) bool { return t.choice != choice }
		if l.nodeOf(rank) == l.nodeOf(c.Rank) {
			terms = append(terms, slices.DeleteFunc(slices.Clone(rows), others)...)
			continue
		}
		seen[l.nodeOf(rank)] = true
		inside := slices.DeleteFunc(append([]term{}, rows...), func(t term) bool { return l.nodeOf(t.rank) != l.nodeOf(rank) })
		slices.SortStableFunc(inside, func(a, b term) int { return cmp.Compare(a.rank, b.rank) })
		terms = append(terms, term{inside: inside})
	}
	return terms
}

// bracket groups the terms whose ranks have the same key, and orders the groups.
// A group's choice is the last of those inside it.
func (c *Combine) bracket(terms []term, key func(rank int) int) []term {
	var groups []term
	for _, t := range terms {
		i := slices.IndexFunc(groups, func(g term) bool { return key(g.rank) == key(t.rank) })
		if i < 0 {
			i, groups = len(groups), append(groups, term{rank: t.rank})
		}
		groups[i].choice = max(groups[i].choice, t.choice)
		groups[i].inside = append(groups[i].inside, t)
	}
	slices.SortFunc(groups, func(a, b term) int {
		if c.Layer.Tree.ByLastChoice {
			return cmp.Compare(a.choice, b.choice)
		}
		return cmp.Compare(key(a.rank), key(b.rank))
	})
	return groups
}

// Token writes a token's Hidden values to dst.
func (c *Combine) Token(dst []uint16, token int) {
	sum := c.open(0)
	for _, bias := range c.Biases {
		c.addRow(sum, 1, bias(token))
	}
	c.add(0, token, c.terms(token))
	for i, x := range sum {
		c.Element.Set(dst, i, x)
	}
}

func (c *Combine) addRow(sum []float32, weight float32, row []uint16) {
	c.widened = c.Element.widen(c.widened[:0], row, len(sum))
	addRow(sum, weight, c.widened)
}

// open starts a sum from +0.
func (c *Combine) open(depth int) []float32 {
	c.sums[depth] = slices.Grow(c.sums[depth][:0], c.Hidden)[:c.Hidden]
	clear(c.sums[depth])
	return c.sums[depth]
}

func (c *Combine) add(depth, token int, terms []term) {
	sum := c.sums[depth]
	for _, t := range terms {
		switch {
		case t.inside != nil:
			inner := c.open(depth + 1)
			c.add(depth+1, token, t.inside)
			for i, x := range inner {
				sum[i] += c.Element.round(x)
			}
		case !c.Layer.ByExpert:
			c.addRow(sum, 1, c.Row(token, t.rank, -1))
		case c.Weights == nil:
			c.addRow(sum, 1, c.Row(token, t.rank, t.choice))
		default:
			c.addRow(sum, c.Weights[token*c.Layer.TopK+t.choice], c.Row(token, t.rank, t.choice))
		}
	}
}

// Check compares a combine's output with the right one, and describes the first
// difference.
func (c *Combine) Check(got []uint16) error {
	e := c.Element
	tokens, want := c.Layer.Tokens(c.Rank), make([]uint16, c.Hidden*e.Words())
	if len(got) < tokens*len(want) {
		return fmt.Errorf("rank %d has %d combined rows, but should have %d", c.Rank, len(got)/len(want), tokens)
	}
	for token := range tokens {
		c.Token(want, token)
		have := got[token*len(want):][:len(want)]
		if at := firstDifference(want, have); at >= 0 {
			value := at / e.Words()
			return fmt.Errorf("rank %d, token %d, value %d: wanted %g (%#04x), got %g (%#04x)",
				c.Rank, token, value, e.Get(want, value), want[at], e.Get(have, value), have[at])
		}
	}
	return nil
}

// WeightSum returns the sum of the returned weights for one of a token's choices. The
// function value gives that choice's value on a rank. With own, and always by
// expert, only the choice's own rank has one.
func (c *Combine) WeightSum(token, choice int, own bool, value func(rank int) float32) float32 {
	l, owner := c.Layer, c.Layer.target(c.Rank, token, choice)
	var add func(terms []term) float32
	add = func(terms []term) (sum float32) {
		for _, t := range terms {
			switch {
			case t.inside != nil:
				sum += add(t.inside)
			case l.ByExpert && t.choice != choice, own && t.rank != owner:
			default:
				sum += value(t.rank)
			}
		}
		return sum
	}
	if sum := add(c.terms(token)); sum == sum {
		return sum
	}
	return math.Float32frombits(NaN32)
}

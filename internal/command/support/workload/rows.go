// Package workload makes up the inputs of dispatch and combine. Each is a cheap
// function of a seed, so any rank can work out those of any other.
package workload

import "math/rand/v2"

// The kinds of value that a seed gives. Each has its own random numbers.
const (
	kindPool = iota
	kindToken
	kindOutput
	kindBias
	kindWeights
	kindSummedWeight
	kindIDs
	kindPopularity
)

// hash mixes its parts into 64 bits.
func hash(seed uint64, parts ...int) uint64 {
	for _, part := range parts {
		seed = (seed ^ seed>>32 + uint64(part) + 1) * 0x9E3779B97F4A7C15
		seed = (seed ^ seed>>29) * 0xBF58476D1CE4E5B9
	}
	return seed ^ seed>>32
}

func generator(seed uint64, parts ...int) *rand.Rand {
	return rand.New(rand.NewPCG(hash(seed, parts...), seed))
}

// windows is the number of different rows that a pool has. So a row that is taken
// for another goes unnoticed once in that many times.
const windows = 1 << 18

// Rows gives rows of finite BF16 values, as windows into one random pool. It is
// safe for concurrent use, and callers must not change what it returns.
type Rows struct {
	seed   uint64
	hidden int
	pool   []uint16
}

// NewRows returns rows of that many values, with magnitudes from 1/128 up to 2.
func NewRows(seed uint64, hidden int) *Rows {
	r := &Rows{seed: seed, hidden: hidden, pool: make([]uint16, windows+hidden)}
	random := generator(seed, kindPool)
	for i := range r.pool {
		bits := uint16(random.Uint32())
		r.pool[i] = bits&0x83FF | 120<<7
	}
	return r
}

// With returns other rows from the same pool, which costs nothing. They may be
// shorter than those that the pool was made for, but not longer.
func (r *Rows) With(seed uint64, hidden int) *Rows {
	return &Rows{seed: seed, hidden: hidden, pool: r.pool}
}

func (r *Rows) window(parts ...int) []uint16 {
	return r.pool[hash(r.seed, parts...)%windows:][:r.hidden:r.hidden]
}

// Token returns the row that a rank dispatches for a token.
func (r *Rows) Token(rank, token int) []uint16 { return r.window(kindToken, rank, token) }

// Output returns the row that an expert's rank gives back for a source's token.
// In the layout by rank, choice is -1.
func (r *Rows) Output(source, token, rank, choice int) []uint16 {
	return r.window(kindOutput, source, token, rank, choice)
}

// Bias returns one of the biases of a rank's token.
func (r *Rows) Bias(which, rank, token int) []uint16 { return r.window(kindBias, which, rank, token) }

// Weight returns the weight of a rank's token and choice, from 0 up to 1.
func Weight(seed uint64, rank, token, choice int) float32 {
	return float32(hash(seed, kindWeights, rank, token, choice)>>40) / (1 << 24)
}

// Weights returns a rank's Weight for each token and choice.
func Weights(seed uint64, rank, tokens, topK int) []float32 {
	weights := make([]float32, tokens*topK)
	for i := range weights {
		weights[i] = Weight(seed, rank, i/topK, i%topK)
	}
	return weights
}

// SummedWeight returns the summed weight that an expert's rank gives back for a source's
// token and choice. Magnitudes differ widely, so that the order of a sum shows.
func SummedWeight(seed uint64, source, token, rank, choice int) float32 {
	bits := hash(seed, kindSummedWeight, source, token, rank, choice)
	return float32(int32(bits>>32)) / float32(uint64(1)<<(24+bits%16))
}

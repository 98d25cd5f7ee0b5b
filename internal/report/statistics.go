package report

import (
	"cmp"
	"slices"
)

// quantile returns the value with that share of the others below it, rounding
// down, or zero if there is none.
func quantile[T cmp.Ordered](values []T, share float64) (zero T) {
	if len(values) == 0 {
		return zero
	}
	return slices.Sorted(slices.Values(values))[int(share*float64(len(values)-1))]
}

func median[T cmp.Ordered](values []T) T { return quantile(values, 0.5) }

func each[T, U any](items []T, f func(T) U) []U {
	results := make([]U, len(items))
	for i, item := range items {
		results[i] = f(item)
	}
	return results
}

func mean(values []float64) (sum float64) {
	for _, v := range values {
		sum += v
	}
	return sum / float64(max(len(values), 1))
}

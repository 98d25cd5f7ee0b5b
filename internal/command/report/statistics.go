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

func sum[T int64 | float64](values []T) (total T) {
	for _, v := range values {
		total += v
	}
	return total
}

func mean(values []float64) float64 { return sum(values) / float64(max(len(values), 1)) }

// largestFirst returns the indices of the values above 0, by descending value.
func largestFirst[T int64 | float64](values []T) (order []int) {
	for i, v := range values {
		if v > 0 {
			order = append(order, i)
		}
	}
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(values[b], values[a]) })
	return order
}

package faulty

import (
	"math"
	"slices"
	"sort"
	"time"
)

// delayQueue holds values until their time. It is short, so it is a sorted slice,
// with the earliest value last.
type delayQueue[T any] struct{ entries []entry[T] }

type entry[T any] struct {
	at    time.Duration
	value T
}

func (a *delayQueue[T]) len() int { return len(a.entries) }

// add puts value after all others that have the same time.
func (a *delayQueue[T]) add(at time.Duration, value T) {
	i := sort.Search(len(a.entries), func(i int) bool { return a.entries[i].at <= at })
	a.entries = slices.Insert(a.entries, i, entry[T]{at, value})
}

// next returns the earliest time, or the end of time.
func (a *delayQueue[T]) next() time.Duration {
	if len(a.entries) == 0 {
		return math.MaxInt64
	}
	return a.entries[len(a.entries)-1].at
}

func (a *delayQueue[T]) due(now time.Duration) bool { return a.next() <= now }

// take removes and returns the earliest value.
func (a *delayQueue[T]) take() T {
	last := len(a.entries) - 1
	value := a.entries[last].value
	a.entries = a.entries[:last]
	return value
}

func (a *delayQueue[T]) remove(match func(T) bool) {
	a.entries = slices.DeleteFunc(a.entries, func(e entry[T]) bool { return match(e.value) })
}

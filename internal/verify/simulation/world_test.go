package simulation

import (
	"container/heap"
	"fmt"
	"io"
	"math/rand/v2"
	"time"
)

// world is the clock, the scheduler and the dice of one history.
type world struct {
	*rand.Rand
	now    time.Duration
	agenda agenda
	serial uint64
	// digest sums up all that has happened, and log, if not nil, gets it as text.
	digest uint64
	log    io.Writer
	// seen counts the things that a history is meant to meet.
	seen map[string]int
}

type event struct {
	at     time.Duration
	serial uint64
	do     func()
}

// agenda is a heap of events. Those of one instant keep their order.
type agenda []*event

func (a agenda) Len() int      { return len(a) }
func (a agenda) Swap(i, j int) { a[i], a[j] = a[j], a[i] }
func (a *agenda) Push(e any)   { *a = append(*a, e.(*event)) }

func (a agenda) Less(i, j int) bool {
	return a[i].at < a[j].at || a[i].at == a[j].at && a[i].serial < a[j].serial
}

func (a *agenda) Pop() any {
	last := (*a)[len(*a)-1]
	*a = (*a)[:len(*a)-1]
	return last
}

func (w *world) after(d time.Duration, do func()) {
	w.serial++
	heap.Push(&w.agenda, &event{w.now + d, w.serial, do})
}

// runUntil does the events in their order, and drops those that are left.
func (w *world) runUntil(over func() bool, limit time.Duration) {
	for end := w.now + limit; !over(); {
		if len(w.agenda) == 0 || w.now > end {
			violate("the group hangs")
		}
		w.step()
	}
	w.agenda = nil
}

// step does the next event.
func (w *world) step() {
	e := heap.Pop(&w.agenda).(*event)
	w.now = e.at
	e.do()
}

// note adds something that a rank has done or met to the history.
func (w *world) note(rank int, what string, numbers ...int64) {
	mix := func(n int64) { w.digest = (w.digest ^ w.digest>>32 ^ uint64(n)) * 0x9E3779B97F4A7C15 }
	mix(int64(w.now))
	mix(int64(rank<<8 | len(what)))
	for _, n := range numbers {
		mix(n)
	}
	if w.log != nil {
		args := []any{w.now, rank}
		for _, n := range numbers {
			args = append(args, n)
		}
		fmt.Fprintf(w.log, "%14v  rank %d "+what+"\n", args...)
	}
}

func (w *world) oneIn(n int) bool { return w.IntN(n) == 0 }

func (w *world) upTo(limit time.Duration) time.Duration {
	return time.Duration(w.Int64N(int64(limit) + 1))
}

// tempo returns the usual delay of a device, a proxy or a rail. They differ widely,
// so that some get as far ahead of others as the protocol allows.
func (w *world) tempo() time.Duration {
	return pick(w, time.Microsecond, 30*time.Microsecond, time.Millisecond)
}

func (w *world) delay(tempo time.Duration) time.Duration {
	if w.oneIn(40) {
		return w.upTo(10 * time.Millisecond)
	}
	return w.upTo(tempo)
}

func pick[T any](w *world, choices ...T) T { return choices[w.IntN(len(choices))] }

// violation is what a history panics with when a check fails.
type violation string

func violate(format string, args ...any) { panic(violation(fmt.Sprintf(format, args...))) }

func must(err error) {
	if err != nil {
		violate("%v", err)
	}
}

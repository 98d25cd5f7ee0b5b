package cpu

import (
	"testing"
	"time"
)

func TestStoresFollowTheFasterWay(t *testing.T) {
	const steps = 10 * trialSteps
	var p storePolicy
	// streamedOf returns how many of the steps stream, given each way's time. One in
	// 50 loses its core.
	streamedOf := func(work storeWork, cached, streamed time.Duration) (count int) {
		for step := range steps {
			stream, took := p.streams(work), cached
			if stream {
				took = streamed
				count++
			}
			if step%50 == 49 {
				took *= 100
			}
			p.note(stream, timedBytes, took)
		}
		return count
	}
	for _, c := range []struct {
		name             string
		work             storeWork
		cached, streamed time.Duration
		least, most      int
	}{
		{"a shared cache", storeWork{rowBytes: 1}, 900, 1000, 1, steps / 20},
		{"the reader moves away", storeWork{rowBytes: 1}, 6000, 1000, steps * 19 / 20, steps - 1},
		{"and back", storeWork{rowBytes: 1}, 900, 1000, 1, trialSteps + steps/20},
		{"slower work", storeWork{rowBytes: 2}, 9000, 10000, 1, steps / 20},
	} {
		if got := streamedOf(c.work, c.cached, c.streamed); got < c.least || got > c.most {
			t.Errorf("%s: %d of %d steps streamed, wanted %d to %d", c.name, got, steps, c.least, c.most)
		}
	}
}

package monitor

import (
	"testing"
	"time"
)

// lonely is the gossip and the host of a rank 0 that alone has come to a safe point.
type lonely struct {
	Gossip
	Host
	readiness Readiness
	quorum    func(bool)
}

func (*lonely) SafePointsPassed() uint64                  { return 0 }
func (l *lonely) PublishReadiness(r Readiness)            { l.readiness = r }
func (l *lonely) CheckQuorum(_, _ []int, done func(bool)) { l.quorum = done }

func (l *lonely) Peer(rank int) Peer {
	if rank == 0 {
		return Peer{State: Present, Readiness: l.readiness}
	}
	return Peer{State: Present}
}

// The other ranks have an error to handle, and are not late.
func TestABrokenGroupEndsTheWaitAtASafePoint(t *testing.T) {
	for _, waited := range []time.Duration{0, time.Minute} {
		var got *Agreement
		l := &lonely{}
		m := &Machine{gossip: l, host: l, size: 2, now: 1}
		m.Timeout = time.Minute
		m.EnterSafePoint(func(a Agreement) { got = &a })
		m.stepSafePoint()
		m.now += waited
		m.stepSafePoint()
		m.failed = true
		if m.stepSafePoint(); l.quorum != nil {
			l.quorum(true)
		}
		if got == nil || !got.Vetoed {
			t.Errorf("in a group that broke after %v, the wait ends with %+v", waited, got)
		}
	}
}

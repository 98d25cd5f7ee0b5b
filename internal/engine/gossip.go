package engine

import (
	"encoding/json"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/protocol/monitor"
)

// gossip implements monitor.Gossip on the control plane, in JSON.
type gossip struct{ member *cluster.Member }

// The topics of the notices between monitors.
const (
	// topicDiagnosis has the diagnosis that breaks the group.
	topicDiagnosis cluster.Topic = iota
	// topicFinding has a monitor.Finding, under the number of its poll.
	topicFinding
	// topicTrouble has no body. Its number is a monitor.Trouble.
	topicTrouble
)

var peerStates = [...]monitor.PeerState{
	cluster.Present: monitor.Present, cluster.Silent: monitor.Silent, cluster.Closed: monitor.Closed,
	cluster.Dead: monitor.Dead, cluster.Lost: monitor.Lost,
}

func (g gossip) Peer(rank int) monitor.Peer {
	a := g.member.Peer(rank)
	return monitor.Peer{
		State: peerStates[a.Presence], Masked: g.member.Evicted(rank) != nil, Poll: a.Poll, Readiness: monitor.Readiness(g.member.Readiness(rank)),
	}
}

func (g gossip) SameProcess(rank int) bool { return g.member.SameProcess(rank) }

func (g gossip) LatestPoll() uint64 {
	poll, _ := g.member.LatestPoll()
	return poll
}

func (g gossip) Answer(poll uint64, s monitor.Status) { g.member.Answer(poll, encode(s)) }

func (g gossip) Status(rank int) (monitor.Status, bool) {
	if s := decode[monitor.Status](g.member.Peer(rank).Answer); s != nil {
		return *s, true
	}
	return monitor.Status{}, false
}

func (g gossip) Finding(after uint64) (monitor.Finding, bool) {
	poll, body := g.member.Notice(topicFinding)
	if poll <= after {
		return monitor.Finding{}, false
	}
	if f := decode[monitor.Finding](body); f != nil {
		return *f, true
	}
	return monitor.Finding{Poll: poll}, true
}

func (g gossip) PublishFinding(f monitor.Finding) bool {
	return g.member.Announce(topicFinding, f.Poll, encode(f))
}

func (g gossip) Trouble() monitor.Trouble {
	number, _ := g.member.Notice(topicTrouble)
	return monitor.Trouble(number)
}

func (g gossip) PublishTrouble(t monitor.Trouble) bool {
	return g.member.Announce(topicTrouble, uint64(t), nil)
}

func (g gossip) Diagnosis() *diagnosis.Diagnosis {
	_, body := g.member.Notice(topicDiagnosis)
	return decode[diagnosis.Diagnosis](body)
}

func (g gossip) PublishDiagnosis(v *diagnosis.Diagnosis) {
	g.member.Announce(topicDiagnosis, 1, encode(v))
}

func (g gossip) MaskReason(rank int) *diagnosis.Diagnosis {
	return decode[diagnosis.Diagnosis](g.member.Evicted(rank))
}

func (g gossip) PublishMask(rank int, reason *diagnosis.Diagnosis) bool {
	return g.member.Evict(rank, encode(reason))
}

func (g gossip) PublishReadiness(r monitor.Readiness) { g.member.PublishReadiness(uint64(r)) }

// encode is for types that cannot fail to be encoded.
func encode(value any) []byte {
	encoded, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return encoded
}

// decode returns nil if there is nothing that it can read. Given no bytes, as in a sound
// group, it allocates nothing.
func decode[T any](encoded []byte) *T {
	if len(encoded) == 0 {
		return nil
	}
	value := new(T)
	if json.Unmarshal(encoded, value) != nil {
		return nil
	}
	return value
}

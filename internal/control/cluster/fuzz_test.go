package cluster

import (
	"bytes"
	"context"
	"testing"
)

func FuzzStatuses(f *testing.F) {
	f.Add(statusFrame([]status{{1, closed, 4}, {1, dead, 0}, {7, present, 9}}).Body)
	f.Add(statusFrame([]status{{8, dead, 0}}).Body)
	f.Add([]byte{1})
	f.Fuzz(func(t *testing.T, body []byte) {
		statuses, err := parseStatuses(body, 8)
		if err != nil {
			return
		}
		b := newGossipState(8, 1, nil)
		b.learn(statuses...)
		if !bytes.Equal(statusFrame(statuses).Body, body) || len(b.learn(statuses...)) > 0 {
			t.Errorf("%+v does not encode as it came, or is new twice", statuses)
		}
	})
}

// FuzzCollective gives a collective call any part from the other rank.
func FuzzCollective(f *testing.F) {
	f.Add(byte(opSplit), []byte{3})
	f.Add(byte(opSplit), []byte{})
	f.Add(byte(opRefused), []byte("why"))
	f.Add(byte(0xff), []byte{0})
	f.Fuzz(func(t *testing.T, c byte, body []byte) {
		m := localGroup(t, Config{Size: 2})[0]
		m.gossip.post(0, 1, append([]byte{c}, body...))
		err := m.Split(t.Context(), func(int) bool { return true })
		if valid := operation(c) == opSplit && len(body) == 1; valid != (err == nil) {
			t.Errorf("got %v", err)
		}
	})
}

// FuzzPeerInfo gives the first phase of Join, which opens no socket, any message from rank
// 0.
func FuzzPeerInfo(f *testing.F) {
	f.Add([]byte(`{"Settings":{"node sizes":"[]","ranks per node":"0","the control protocol":"2","the group's size":"2"}}`))
	f.Add([]byte(`{"Rank":-1,"Contact":"::1%x"}`))
	f.Add([]byte(`null`))
	f.Fuzz(func(t *testing.T, message []byte) {
		cfg := Config{Rank: 1, Size: 2, AllGather: func(_ context.Context, mine []byte) ([][]byte, error) {
			return [][]byte{message, mine}, nil
		}}
		must(t, cfg.complete())
		j := &joining{cfg: cfg, rendezvous: allGatherRendezvous{cfg}}
		if err := j.exchangePeerInfo(t.Context()); err == nil && (j.member.Size() != 2 || !j.contact().IsValid()) {
			t.Errorf("accepted %+v", j.ranks)
		}
	})
}

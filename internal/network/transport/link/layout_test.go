package link

import (
	"slices"
	"testing"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/transporttest"
)

func TestUnequalPortsShareTheirSpeed(t *testing.T) {
	y, p := new(Layout), new(Peer)
	y.addLinks(p, []Port{{"a", 400, 4, 0}, {"b", 100, 4, 1}}, []Port{{"x", 400, 8, 0}, {"y", 400, 2, 1}, {"z", 50, 0, 2}}, nil)
	want := []transport.Rail{{Name: "a to x", Speed: 200, Paths: 4}, {Name: "b to y", Speed: 100, Paths: 2}, {Name: "a to z", Speed: 50, Paths: 1}}
	if !slices.Equal(p.rails, want) {
		t.Errorf("got %v, want %v", p.rails, want)
	}
}

func TestQueueKeepsItsOrderAsItGrows(t *testing.T) {
	var q Queue[int]
	next := 0
	for i := range 1000 {
		if q.Push(i); i%3 == 0 {
			if got := q.Pop(); got != next {
				t.Fatalf("got %d, want %d", got, next)
			}
			next++
		}
	}
}

func TestAFlushCoversOnlyEarlierArrivals(t *testing.T) {
	var f Flush
	y := new(Layout)
	f.Hold(&Link{Peer: new(Peer)}, 1)
	f.Started()
	f.Hold(&Link{Peer: new(Peer)}, 2)
	if f.Due() || y.Events.Len() != 0 {
		t.Fatal("a running read must be waited for")
	}
	if f.Finished(y); y.Events.Len() != 1 || y.Events.Pop().Tag != 1 || !f.Due() {
		t.Error("the second arrival needs a read of its own")
	}
}

func FuzzLinkRequest(f *testing.F) {
	for _, seed := range transporttest.Mutations([]byte(`{"Peers":[0,2],"RegionBytes":[64],"Ports":[{"Name":"a","Speed":1}]}`)) {
		f.Add(seed)
	}
	own := linkRequest{Peers: []int{1}, RegionBytes: []int64{64}, Ports: []Port{{Name: "b", Speed: 1}}}
	f.Fuzz(func(t *testing.T, data []byte) {
		y, err := newLayout(transport.Job{}, own, [][]byte{nil, data}, nil)
		if err == nil && (len(y.Links) < 1 || len(y.Links) > transport.MaxRails || y.Peers[0].regionBytes[0] <= 0 || y.Peers[0].rails[0].Speed <= 0) {
			t.Errorf("accepted %+v", y.Peers[0])
		}
	})
}

func FuzzPeerInfo(f *testing.F) {
	for _, seed := range transporttest.Mutations([]byte(`{"FirstLinks":[0,2],"Device":"AAAA"}`)) {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if c, err := parsePeerInfo(data, 1); err == nil && (c.FirstLinks[1] < 0 || c.FirstLinks[1] > 1<<20) {
			t.Errorf("accepted %+v", c)
		}
	})
}

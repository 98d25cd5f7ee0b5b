//go:build linux

package verbs

import (
	"bytes"
	"fmt"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/nic"
	"github.com/shunter-ep/shunter/internal/network/transport/transporttest"
)

// deliver sends that many bytes from rank 0 over a rail, and checks them.
func deliver(t *testing.T, ranks []*transporttest.Rank, rail, size int) {
	t.Helper()
	from, to := ranks[0], ranks[1]
	from.Events, to.Events = nil, nil
	want := bytes.Repeat([]byte{from.Memory[0][0] + 1}, size)
	copy(from.Memory[0], want)
	transporttest.Post(t, ranks, from, transport.Write{Peer: 1, Rail: rail, Dst: transport.Place{Offset: 8}, Bytes: int64(size), Tag: 7})
	transporttest.Until(t, ranks, func() bool {
		return from.Count(transport.Failed) > 0 || len(from.Events) > 0 && to.Count(transport.Arrived) > 0
	})
	if len(from.Events) != 1 || from.Count(transport.Sent) != 1 || !bytes.Equal(to.Memory[0][8:][:size], want) {
		t.Fatalf("a write of %d bytes left wrong bytes, or gave the events %+v", size, from.Events)
	}
}

func TestEveryQueuePairOfARailIsTestedAndUsed(t *testing.T) {
	for env, want := range map[string]int{"": 4, "NCCL_IB_QPS_PER_CONNECTION=8": 8} {
		f := newFakeNICs(t)
		ranks, devices := f.connect(t, nic.RoCE, 1, env)
		if rails := ranks[0].Rails(1); len(rails) != 1 || rails[0].Paths != want || len(f.pairs) != 2*want {
			t.Fatalf("with %q, there are %d queue pairs for the rails %+v", env, len(f.pairs), rails)
		}
		// Each pair uses up its receives, so they must be posted again.
		for range want * (mostReceives + 1) {
			deliver(t, ranks, 0, 64)
		}
		for i, q := range f.railPairs(devices[0]) {
			if len(q.requests) != mostReceives+2 || q.requests[0] != "1/4096/2" {
				t.Errorf("with %q, pair %d had %d requests, the first being %s", env, i, len(q.requests), q.requests[0])
			}
		}
	}
}

func TestRowsAvoidAStuckPairAndAPingDoesNot(t *testing.T) {
	f := newFakeNICs(t)
	ranks, devices := f.connect(t, nic.RoCE, 1, "")
	stuck := f.railPairs(devices[0])[0]
	stuck.held, stuck.requests = true, nil
	transporttest.Post(t, ranks, ranks[0], transport.Write{Peer: 1, Bytes: 100})
	for range 9 {
		deliver(t, ranks, 0, 64)
	}
	transporttest.Post(t, ranks, ranks[0], transport.Write{Peer: 1})
	if got := fmt.Sprint(stuck.requests); got != "[1/100/2 1/0/2]" {
		t.Errorf("the stuck pair had the requests %s", got)
	}
}

func TestLargeWritesCanBeRoutedAdaptively(t *testing.T) {
	const whole, split = "[1/8192/2 1/8193/2]", "[1/8192/2 0/8193/0 1/0/2]"
	for _, c := range []struct {
		kind      nic.Kind
		env, want string
	}{
		{nic.InfiniBand, "", split},
		{nic.InfiniBand, "NCCL_IB_ADAPTIVE_ROUTING=0", whole},
		{nic.RoCE, "", whole},
		{nic.RoCE, "NCCL_IB_ADAPTIVE_ROUTING=1", split},
	} {
		f := newFakeNICs(t)
		ranks, devices := f.connect(t, c.kind, 1, "NCCL_IB_QPS_PER_CONNECTION=1 "+c.env)
		deliver(t, ranks, 0, 8192)
		deliver(t, ranks, 0, 8193)
		if got := fmt.Sprint(f.railPairs(devices[0])[0].requests[1:]); got != c.want {
			t.Errorf("%+v: the requests are %s", c, got)
		}
	}
}

// Both work requests of the write complete with an error, though only one is signalled.
func TestOnePairsFailureEndsItsWholeRail(t *testing.T) {
	f := newFakeNICs(t)
	ranks, devices := f.connect(t, nic.InfiniBand, 1, "NCCL_IB_QPS_PER_CONNECTION=2")
	f.railPairs(devices[0])[0].refusing = true
	transporttest.Post(t, ranks, ranks[0], transport.Write{Peer: 1, Bytes: 1 << 20})
	p := devices[0].ports[0]
	transporttest.Until(t, ranks, func() bool { return len(ranks[0].Events) > 0 && len(f.cqs[p.cq]) == 0 })
	if events := ranks[0].Events; len(events) != 1 || !strings.Contains(fmt.Sprint(events[0].Err), "a write failed") || p.unfinished != 0 {
		t.Errorf("got %+v, with %d writes unfinished", events, p.unfinished)
	}
	for i, q := range f.railPairs(devices[0]) {
		if q.state != qpStateError || len(q.receives) > 0 {
			t.Errorf("pair %d is in state %d, with %d receives", i, q.state, len(q.receives))
		}
	}
}

func TestBothEndsUseTheECEOptionsThatTheyShare(t *testing.T) {
	for env, want := range map[string]uint32{"": 1, "NCCL_IB_ECE_ENABLE=0": 0} {
		f := newFakeNICs(t)
		_, devices := f.connect(t, nic.RoCE, 1, env)
		for i, q := range f.railPairs(devices[0]) {
			if peer := f.pairs[q.peer]; q.requested != want || q.inUse != want || peer.inUse != want {
				t.Errorf("with %q, the ends of pair %d are %+v and %+v", env, i, q, peer)
			}
		}
	}
}

func TestOnlyARailWithASpareFailsWhenItsPortGoesDown(t *testing.T) {
	f := newFakeNICs(t)
	ranks, devices := f.connect(t, nic.InfiniBand, 2, "")
	d := devices[0]
	for _, p := range d.ports {
		f.raise(p, eventPortError)
	}
	transporttest.Until(t, ranks, func() bool { return len(ranks[0].Events) > 0 })
	if events := ranks[0].Events; len(events) != 1 || events[0].Rail != 0 || !strings.Contains(fmt.Sprint(events[0].Err), "nic0:1 went down") {
		t.Fatalf("got %+v", events)
	}
	f.raise(d.ports[1], eventPortActive)
	deliver(t, ranks, 1, 64)
	if d.ports[1].down {
		t.Error("the port still counts as down")
	}

	// If the port stays down, the NIC gives up in the end.
	f.raise(d.ports[1], eventPortError)
	f.pair(d.rails[1].pairs[0].qp).refusing = true
	transporttest.Post(t, ranks, ranks[0], transport.Write{Peer: 1, Rail: 1})
	transporttest.Until(t, ranks, func() bool { return len(ranks[0].Events) > 1 })
	if err := fmt.Sprint(ranks[0].Events[1].Err); !strings.Contains(err, "a write failed") || !strings.Contains(err, "nic1:1 went down") {
		t.Errorf("got %s", err)
	}
}

func TestAPortWithoutARouteIsLeftOutUnlessItIsTheOnlyOne(t *testing.T) {
	f := newFakeNICs(t)
	f.unroutable = 0
	ranks, _ := f.connect(t, nic.RoCE, 2, "")
	if rails := ranks[0].Rails(1); len(rails) != 1 || rails[0].Name != "nic1:1 to nic1:1" {
		t.Fatalf("the rails are %+v", rails)
	}
	deliver(t, ranks, 0, 64)

	jobs, open := transporttest.Jobs(2), f.open(nic.RoCE, 1, "", make([]*device, 2))
	for rank, err := range transporttest.Each(2, func(rank int) error {
		_, err := open(t.Context(), jobs[rank], []int{1 - rank}, nil)
		return err
	}) {
		if !strings.Contains(fmt.Sprint(err), "(nic0:1 to nic0:1): routing from") {
			t.Errorf("rank %d got %v", rank, err)
		}
	}
}

func TestDataDirectIsFoundWhereTheLibraryHasIt(t *testing.T) {
	f, port := newFakeNICs(t), nic.Port{Device: "nic1"}
	if got := f.lib.findDataDirect(port); got != "/devices/direct" {
		t.Errorf("got %q", got)
	}
	if f.lib.regDataDirectMR = 0; f.lib.findDataDirect(port) != "" {
		t.Error("a library that cannot register for Data Direct has found it")
	}
}

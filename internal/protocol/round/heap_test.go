package round

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/model"
)

func topologyOf(sizes ...int) *Topology {
	var nodeOf []int
	for node, size := range sizes {
		nodeOf = append(nodeOf, slices.Repeat([]int{node}, size)...)
	}
	return NewTopology(nodeOf)
}

// drawBudget draws nodes of any sizes, whose ranks need not be neighbours.
func drawBudget(t *rapid.T) Budget {
	nodeOf := topologyOf(rapid.SliceOfN(rapid.IntRange(1, 9), 1, 6).Draw(t, "sizes")...).Node
	return Budget{
		Topology: NewTopology(rapid.Permutation(nodeOf).Draw(t, "nodes")),
		Granule:  rapid.SampledFrom([]int64{16 << 10, 2 << 20}).Draw(t, "granule"), HostMailbox: rapid.Bool().Draw(t, "host mailbox"),
		Forwards: rapid.Bool().Draw(t, "forwards"),
	}
}

func TestBothEndsOfALinkAgree(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		top := drawBudget(t).Topology
		lost := rapid.SliceOfDistinct(rapid.IntRange(0, top.Ranks()-1), rapid.ID).Draw(t, "lost")
		if len(lost) > 0 {
			top = top.Without(lost)
		}
		if len(lost) == 1 && top.MostChannels > top.SpareChannels {
			t.Fatalf("the loss of one rank takes more than the spare relay channels: %+v", top)
		}
		left := map[int]bool{}
		for rank, node := range top.Node {
			left[node] = left[node] || !top.Lost(rank)
		}
		maps.DeleteFunc(left, func(_ int, alive bool) bool { return !alive })
		for rank, node := range top.Node {
			var channels, relays int
			links := top.Links(rank)
			if top.Lost(rank) && len(links) == 0 {
				continue
			}
			for i, link := range links {
				back := layout.Link{Rank: int32(rank), Node: int32(node), Channel: link.MyChannel, MyChannel: link.Channel, MyIndex: int32(i)}
				back.MyStaging = int32(layout.Other(link.Node, int32(node)))
				if top.Links(int(link.Rank))[link.MyIndex] != back {
					t.Fatalf("rank %d has %+v, but the other end lacks %+v", rank, link, back)
				}
				if link.Channel >= 0 && (int(link.Channel) != channels || top.Channels(node)[link.Rank] != channels) {
					t.Fatalf("rank %d has %+v, which should be its relay channel %d", rank, link, channels)
				}
				channels += int(min(link.Channel+1, 1))
				relays += int(min(link.MyChannel+1, 1))
			}
			if relays != len(left)-1 || channels > top.MostChannels || len(links) > top.LinkRoom {
				t.Fatalf("rank %d has %d relays, %d relay channels and %d links in %+v", rank, relays, channels, len(links), top)
			}
		}
	})
}

func TestEqualNodesNeedALinkPerNode(t *testing.T) {
	top := topologyOf(slices.Repeat([]int{8}, 20)...)
	for rank := range top.Ranks() {
		if n := len(top.Linked(rank)); n != 19 {
			t.Fatalf("rank %d has %d links", rank, n)
		}
	}
}

func TestHeapsStayWithinTheirBudget(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		b := drawBudget(t)
		if _, err := b.Divide(b.Minimum() - 1); err == nil || !strings.Contains(err.Error(), fmt.Sprint("at least ", b.Minimum())) {
			t.Fatalf("a byte below the minimum gave %v", err)
		}
		bytes := b.Minimum() + rapid.Int64Range(0, 8<<30).Draw(t, "spare")
		h, err := b.Divide(bytes)
		larger, _ := b.Divide(bytes + rapid.Int64Range(0, 1<<30).Draw(t, "more"))
		_, control := b.Control(0)
		switch {
		case err != nil:
			t.Fatal(err)
		case h.Bytes() > bytes || h.Bytes() <= bytes-2*b.Granule-1<<20:
			t.Fatalf("a budget of %d gave %d bytes", bytes, h.Bytes())
		case h.SlotsAt+layout.Slots*h.Room.Slot+layout.RelayBuffers*h.Room.Relay > h.DeviceBytes || layout.Slots*h.Room.Wire > h.WireBytes || control > h.ControlBytes:
			t.Fatalf("the parts of %+v do not fit in it", h)
		case h.DeviceBytes%b.Granule != 0 || h.WireBytes%b.Granule != 0 || (h.SlotsAt|h.Room.Slot|h.Room.Wire|h.Room.Relay)%128 != 0:
			t.Fatalf("%+v is not aligned", h)
		case !larger.Room.Holds(h.Room):
			t.Fatalf("more memory shrank the room from %+v to %+v", h.Room, larger.Room)
		}
	})
}

// drawSignature draws a call with rows of that many BF16 values.
func drawSignature(t *rapid.T, m model.Model) (layout.Signature, Request) {
	either := func(f layout.Flags) layout.Flags { return f.If(rapid.Bool().Draw(t, fmt.Sprint("flag ", f))) }
	signature := layout.Signature{
		Kind: layout.KindDispatch, TopK: int32(m.TopK), Experts: int32(m.Experts), RowBytes: int32(2 * m.Hidden),
		Flags: either(layout.ByExpert) | either(layout.Direct) | either(layout.SumRanks) | either(layout.SumNodes),
	}
	signature.Flags |= layout.SumRanks.If(!signature.Has(layout.ByExpert))
	if rapid.Bool().Draw(t, "combine") {
		signature.Kind, signature.Flags = layout.KindCombine, signature.Flags|either(layout.SumsWeights)
	} else {
		signature.ScaleWords, signature.Flags = int32(m.Hidden/128), signature.Flags|either(layout.Weighted)
	}
	return signature, Request{
		MostTokens: rapid.Int64Range(0, 5000).Draw(t, "tokens"), Exact: rapid.Bool().Draw(t, "exact"), Split: rapid.Bool().Draw(t, "split"),
	}
}

// A heap that set-up accepts cannot fail a call of a known model.
func TestEveryHeapRunsEveryModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		b := drawBudget(t)
		h, _ := b.Divide(b.Minimum() + rapid.SampledFrom([]int64{0, 5 << 20, 1 << 30}).Draw(t, "spare"))
		s := Scheduler{Budget: b, Room: h.Room, WaveBytes: rapid.Int64Range(0, 8<<20).Draw(t, "wave")}
		for _, m := range model.All {
			var c layout.Call
			var request Request
			*c.Signature(), request = drawSignature(t, m)
			if err := s.Schedule(&c, request, new(Schedule)); err != nil {
				t.Fatalf("%s, %+v: %v", m.Name, c.Signature(), err)
			}
			tokens := int64(c.Signature().WaveTokens)
			if _, need := s.arrange(c.Signature(), tokens, int(c.Geometry.Channels)); !h.Room.Holds(need) {
				t.Fatalf("%s: a wave needs %+v, but a slot has %+v", m.Name, need, h.Room)
			}
			if waves := int64(c.Waves); waves*tokens < request.MostTokens || waves > 1 && (waves-1)*tokens >= request.MostTokens {
				t.Fatalf("%s: %d waves of %d for %d tokens", m.Name, waves, tokens, request.MostTokens)
			}
		}
	})
}

// A graph keeps the geometry of its calls, and eager ranks must go on matching it.
func TestACallWithACapOutlivesARelay(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		b := drawBudget(t)
		h, _ := b.Divide(b.Minimum() + rapid.Int64Range(0, 1<<30).Draw(t, "spare"))
		signature, request := drawSignature(t, rapid.SampledFrom(model.All).Draw(t, "model"))
		request.Exact = false
		schedule := func(b Budget) (c layout.Call) {
			*c.Signature() = signature
			if err := (&Scheduler{Budget: b, Room: h.Room}).Schedule(&c, request, new(Schedule)); err != nil {
				t.Fatal(err)
			}
			return c
		}
		before := schedule(b)
		b.Topology = b.Without([]int{rapid.IntRange(0, b.Ranks()-1).Draw(t, "lost")})
		switch after := schedule(b); {
		case int(after.Geometry.Channels) < b.MostChannels:
			t.Fatalf("%d relay channels are needed, but the call has %d", b.MostChannels, after.Geometry.Channels)
		case int(before.Geometry.Channels) < b.MostChannels && before.Waves > 1:
			t.Fatalf("a call of %d waves kept no spare relay channels", before.Waves)
		case int(before.Geometry.Channels) >= b.MostChannels && after != before:
			t.Fatalf("the call changed from\n%+v to\n%+v", before, after)
		}
	})
}

func TestARefusalNamesAHeapThatWillDo(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		b := drawBudget(t)
		signature, request := drawSignature(t, model.Model{Hidden: layout.MaxRowBytes / 2, Experts: 256, TopK: 64})
		request.MostTokens %= 4
		schedule := func(bytes int64) error {
			h, _ := b.Divide(bytes)
			c := layout.Call{Header: layout.Header{Fixed: layout.FixedHeader{Signature: signature}}}
			return (&Scheduler{Budget: b, Room: h.Room}).Schedule(&c, request, new(Schedule))
		}
		err := schedule(b.Minimum())
		if err == nil {
			return
		}
		var advised int64
		_, advice, _ := strings.Cut(err.Error(), "at least ")
		if _, scanErr := fmt.Sscan(advice, &advised); scanErr != nil || schedule(advised) != nil {
			t.Fatalf("%v; that gives %v", err, schedule(advised))
		}
	})
}

// A low-latency decode of DeepSeek-V3 must take one wave in the heap that DeepEP asks for, whatever the ranks.
func TestDecodeFitsDeepEPsHeap(t *testing.T) {
	const tokens, experts, deepEP = 128, 256, 4 * 256 * 128 * 14336
	for nodes := 1; nodes <= 32; nodes++ {
		b := Budget{Topology: topologyOf(slices.Repeat([]int{8}, nodes)...), Granule: 2 << 20, HostMailbox: true}
		if hint := b.Hint(Demand{Tokens: tokens, Hidden: 7168, TopK: 8, Experts: experts}); hint > deepEP {
			t.Errorf("%d nodes need %d bytes", nodes, hint)
		}
		expectOneWave(t, b, deepEP, Demand{Tokens: tokens, Hidden: 7168, TopK: 8, Experts: experts})
	}
}

package simulation

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/network/proxy"
	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// never is the lag of a write that is lost.
const never = time.Duration(math.MaxInt64)

var errRail = errors.New("the rail has failed")

func named(rail int, cause error) error { return fmt.Errorf("rail %d: %w", rail, cause) }

// network promises no more than transport.Endpoint does. Every write, arrival and
// completion takes a time of its own, and so overtakes others.
type network struct {
	rails []transport.Rail
	// buffered is like TCP: a write is copied, and reported sent, as it starts.
	// Otherwise it is like RDMA, and reads its source as it lands.
	buffered bool
	// One write in fullOdds finds no room, and one arrival in repeatOdds comes twice.
	fullOdds, repeatOdds int
}

func drawNetwork(w *world) network {
	n := network{buffered: w.oneIn(2), fullOdds: pick(w, 4, 1000), repeatOdds: pick(w, 5, 1000)}
	for range pick(w, 1, 2, 2, 3) {
		n.rails = append(n.rails, transport.Rail{Speed: pick(w, 1.0, 1.0, 2.0)})
	}
	return n
}

// port is a rank's proxy, and its end of the network.
type port struct {
	machine    *proxy.Machine
	proxyTempo time.Duration
	// ends has this end of each rail, by peer.
	ends   map[int][]end
	events []transport.Event
	// due and watching say that the proxy is scheduled to run, soon and at its vigil.
	due, watching bool
	// doorbells has the latest round that was rung in each slot.
	doorbells [layout.Slots]layout.Round
}

type end struct {
	tempo time.Duration
	// lag holds up the writes that start here.
	lag time.Duration
	// failed ends the writing, and shut the landing. doomed marks a rail with a
	// fault, and warned one that this end has warned of.
	failed, shut, doomed, warned bool
	// reading has the writes that may yet read their source.
	reading []*flight
}

// flight is a write on its way.
type flight struct {
	transport.Write
	g        *group
	from, to *rank
	round    layout.Round
	data     []byte
	sum      uint64
}

func (r *rank) connect() {
	r.ends = map[int][]end{}
	for _, link := range r.links {
		for range r.g.rails {
			r.ends[int(link.Rank)] = append(r.ends[int(link.Rank)], end{tempo: r.g.tempo()})
		}
	}
	var err error
	r.machine, err = proxy.NewMachine(proxy.Config{
		Group: &r.tables, Relay: r.relayForProxy, Control: r.regions[proxy.ControlRegion], First: r.g.first, Warn: r.warn,
	}, r, func(*uint32) {})
	must(err)
}

// relayForProxy has the device run a deferred relay some time later, as a GPU does.
func (r *rank) relayForProxy(n layout.Round) {
	r.g.after(max(r.thaw-r.g.now, 0)+r.g.delay(r.tempo), func() {
		if r.stopped || r.paused() {
			if !r.stopped {
				r.relayForProxy(n)
			}
			return
		}
		before := r.controlBlock.Relayed
		if r.device.Relay(n); r.controlBlock.Relayed != before {
			r.g.seen["relays that the proxy starts"]++
			r.wakeProxy()
			r.g.stir(r)
		}
	})
}

// warn checks that a warning names a rail that has had a fault, and is its first.
func (r *rank) warn(peer int, cause error) {
	var rail int
	_, err := fmt.Sscanf(cause.Error(), "rail %d", &rail)
	near, far := &r.ends[peer][rail], &r.g.ranks[peer].ends[r.number][rail]
	if err != nil || !near.doomed || near.warned || far.warned {
		violate("rank %d gives a wrong warning, or a second: %v", r.number, cause)
	}
	near.warned = true
	r.g.seen["failovers"]++
}

// checkWarnings requires one for each rail that both ends have shut.
func (g *group) checkWarnings() {
	for _, r := range g.live {
		for _, link := range r.links {
			for rail, near := range r.ends[int(link.Rank)] {
				if far := g.ranks[link.Rank].ends[r.number][rail]; near.shut && far.shut && !near.warned && !far.warned {
					violate("nobody warns of rail %d between rank %d and rank %d", rail, r.number, link.Rank)
				}
			}
		}
	}
}

// Rails implements proxy.Network.
func (r *rank) Rails(int) []transport.Rail { return r.g.rails }

// Shut implements proxy.Network.
func (r *rank) Shut(peer, rail int, cause error) error {
	e := &r.ends[peer][rail]
	if e.shut = true; !e.doomed && !r.masked.Has(peer) && !r.masked.Has(r.number) {
		violate("rank %d shuts rail %d to rank %d, which is sound", r.number, rail, peer)
	}
	// Its writes may still land, but with what they have read by now.
	for _, f := range e.reading {
		f.data = bytes.Clone(f.data)
	}
	e.reading = nil
	r.failRail(peer, rail, cause)
	return nil
}

func (r *rank) failRail(peer, rail int, cause error) {
	if e := &r.ends[peer][rail]; !e.failed {
		e.failed = true
		r.report(transport.Event{Kind: transport.Failed, Peer: peer, Rail: rail, Err: named(rail, cause)})
	}
}

// Write implements proxy.Network.
func (r *rank) Write(w transport.Write) error {
	g, e := r.g, &r.ends[w.Peer][w.Rail]
	switch {
	case e.failed:
		return named(w.Rail, errRail)
	case g.oneIn(g.fullOdds):
		r.wakeProxy()
		return transport.ErrFull
	}
	f := &flight{Write: w, g: g, from: r, to: g.ranks[w.Peer], data: bytesAt(r.regions[w.Src.Region].Add(w.Src.Offset), w.Bytes)}
	switch {
	case w.Bytes == 0:
	case w.Src.Region == proxy.WireRegion:
		f.round = r.doorbells[w.Src.Offset/r.tables.WireBytes]
	default:
		f.round = r.doorbells[int64(mem.Of(f.data)-mem.Addr(r.tables.SendDescriptors))/mem.SizeOf[layout.SendDescriptor]()%layout.Slots]
	}
	if g.buffered {
		f.data = bytes.Clone(f.data)
		g.after(g.delay(e.tempo), f.sent)
	} else if f.sum = fingerprint(f.data); w.Bytes > 0 {
		e.reading = append(e.reading, f)
	}
	g.note(r.number, "writes the tag %#x to rank %d on rail %d", int64(w.Tag), int64(w.Peer), int64(w.Rail))
	g.after(g.delay(e.tempo), f.travel)
	return nil
}

func (f *flight) sent() {
	if !f.from.ends[f.Peer][f.Rail].failed {
		f.from.report(transport.Event{Kind: transport.Sent, Peer: f.Peer, Rail: f.Rail, Tag: f.Tag, Bytes: f.Bytes})
	}
}

// travel is the point at which the write meets its rail's fault, if there is one.
func (f *flight) travel() {
	switch lag := f.from.ends[f.Peer][f.Rail].lag; {
	case lag == never || f.from.side != f.to.side || f.g.swallows(f):
	case lag == 0:
		f.land()
	default:
		f.g.after(lag/2+f.g.upTo(lag/2), f.land)
	}
}

func (f *flight) land() {
	g := f.g
	if f.from.asleep {
		f.from.writes = append(f.from.writes, f)
		return
	}
	near := &f.from.ends[f.Peer][f.Rail]
	near.reading = slices.DeleteFunc(near.reading, func(other *flight) bool { return other == f })
	if f.to.ends[f.from.number][f.Rail].shut {
		g.seen["writes to a shut rail"]++
		return
	}
	if f.Bytes > 0 {
		f.checkLanding()
		copy(bytesAt(f.to.regions[f.Dst.Region].Add(f.Dst.Offset), f.Bytes), f.data)
	}
	g.note(f.Peer, "gets the tag %#x from rank %d on rail %d", int64(f.Tag), int64(f.from.number), int64(f.Rail))
	arrive := func() {
		f.to.report(transport.Event{Kind: transport.Arrived, Peer: f.from.number, Rail: f.Rail, Tag: f.Tag})
	}
	if arrive(); g.oneIn(g.repeatOdds) {
		g.after(g.upTo(20*time.Millisecond), arrive)
	}
	if !g.buffered {
		g.after(g.delay(near.tempo), f.sent)
	}
}

func (r *rank) report(e transport.Event) {
	r.events = append(r.events, e)
	r.wakeProxy()
}

func (r *rank) wakeProxy() {
	if !r.due && !r.stopped {
		r.due = true
		r.g.after(max(r.thaw-r.g.now, 0)+r.g.delay(r.proxyTempo), r.runProxy)
	}
}

// runProxy is one turn of the proxy, which takes some of its events in any order.
func (r *rank) runProxy() {
	g, m := r.g, r.machine
	if r.due = false; r.stopped || r.paused() {
		r.wakeProxy()
		return
	}
	m.Tick(g.now)
	m.Send()
	if len(r.events) > 0 {
		for range pick(g.world, len(r.events), 1+g.IntN(len(r.events))) {
			i := g.IntN(len(r.events))
			e := r.events[i]
			r.events = slices.Delete(r.events, i, i+1)
			m.Handle(e)
		}
		r.wakeProxy()
		g.stir(r)
	} else if m.CheckInterval() > 0 && !r.watching && !m.Quiet() {
		r.watching = true
		g.after(m.CheckInterval(), func() {
			r.watching = false
			r.wakeProxy()
		})
	}
}

// Package proxy carries a rank's messages to and from other nodes.
//
// In every round a rank sends one message over each of its links. A message is a header,
// and up to two runs of bytes from the rank's wire slot. The device writes a send
// descriptor for each message and rings a doorbell. The proxy then cuts the messages into
// pieces and writes them to the peers. A peer's proxy sets the message's mailbox once all
// its pieces have arrived. Before that it says when the message is opened, and how far it has come.
//
// The rows of a relay that sums are not there when the doorbell rings. Only the header and the
// weights then leave at once, and the rows follow as the device releases them.
//
// Machine is the protocol, with no I/O and no clock of its own. Proxy drives a Machine
// over an endpoint. Neither allocates in a round, nor calls CUDA.
//
// No message is acknowledged. A rank sends round n only after it has finished round n-2,
// for which every peer must have finished round n-4. There are four slots, so a slot is
// free at both ends by the time that it is used again. The two ends of a link exchange
// notices only when a rail fails or the link is stuck.
package proxy

import (
	"cmp"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// The regions that every rank registers, in this order.
const (
	ControlRegion = iota
	WireRegion
)

// Config describes one rank to its proxy.
type Config struct {
	// Group's tables, its control block and all mailboxes must be in host memory.
	Group *layout.Group
	// Control is the start of the control region, which all ranks lay out alike.
	Control mem.Addr
	First   layout.Round
	// Alone says that no other rank needs a processor of this process.
	Alone bool
	// Cores are those near the NICs. A proxy that spins keeps to them.
	Cores []int
	// SharedPorts says that the transport cannot shut one link without the others.
	SharedPorts bool
	// Relay is that of the device.
	Relay func(layout.Round)
	// Warn, if not nil, is called for each rail that a link goes on without. Of the link's two
	// ends, only the one that knows more of the cause calls it.
	Warn func(peer int, cause error)
}

// Network is the part of a transport.Endpoint that a Machine gives orders to.
type Network interface {
	Write(transport.Write) error
	Rails(peer int) []transport.Rail
	Shut(peer, rail int, cause error) error
}

// Machine is one rank's side of the protocol. One goroutine at a time may use
// it, apart from Bytes, Loads and Failure.
type Machine struct {
	group   layout.Group
	control mem.Addr
	codec   codec
	network Network
	wake    func(*uint32)
	warn    func(peer int, cause error)
	relay   func(layout.Round)
	// sharedPorts is as in the Config.
	sharedPorts bool

	links  []link
	byRank []*link
	// next is the first round that is not yet cleared for sending.
	next layout.Round
	// node is the wait for the mailboxes of this node, which may hold round next back.
	node round.Wait
	// relaying is the wait of the first cleared round whose relay may yet have to be started.
	relaying round.Wait
	// turn is the link that is served first.
	turn int
	// latestBytes is the size of the rows of the message that was begun last.
	latestBytes int64
	// now is the time that the machine was last told, and checked is when it last checked its
	// links. checkInterval is as CheckInterval returns it.
	now, checked, checkInterval time.Duration
	// These say that some link may have notices that are due, or that found no room.
	noticesDue, noticesRefused bool

	// failure is the error that has ended a link. railFailure is that of a rail whose lost
	// pieces are not yet known.
	failure, railFailure atomic.Pointer[error]
}

// link is the state of the exchange with one peer.
type link struct {
	rank int
	// index is the link's position here, and remoteIndex that at the peer.
	index, remoteIndex int
	// down is set once nothing more can be sent, and gone if the peer was masked after its end.
	down, gone bool
	// outdated is set once a late write of a masked peer could land in a slot that is in use
	// again.
	outdated bool
	outbox
	inbox
	failover
	messageTimes messageTimes
}

// NewMachine returns a machine. It calls wake on each word of a mailbox that it has
// changed and that a thread sleeps on.
func NewMachine(c Config, network Network, wake func(*uint32)) (*Machine, error) {
	g := c.Group
	codec, err := newCodec(g.WireBytes)
	if err != nil {
		return nil, err
	}
	m := &Machine{
		group: *g, control: c.Control, codec: codec, network: network, wake: wake, warn: c.Warn, relay: c.Relay, next: c.First, sharedPorts: c.SharedPorts,
		links: make([]link, g.LinkCount), byRank: make([]*link, g.Ranks), turn: int(g.Node),
	}
	m.node = round.Wait{Group: &m.group, Scope: layout.ScopeNode, Round: m.next}
	m.relaying = round.Wait{Group: &m.group, Scope: layout.ScopeNode, Round: m.next}
	for i, peer := range g.Links.Slice(int(g.LinkCount)) {
		rank := int(peer.Rank)
		rails := network.Rails(rank)
		if len(rails) == 0 {
			return nil, fmt.Errorf("rank %d has no connection to rank %d", g.Rank, rank)
		}
		m.links[i] = link{
			rank: rank, index: i, remoteIndex: int(peer.MyIndex),
			outbox: newOutbox(c.First, rails, i), inbox: newInbox(c.First, codec.pieces()),
		}
		m.byRank[rank] = &m.links[i]
		if len(rails) > 1 {
			m.checkInterval = min(max(time.Duration(g.TimeoutNs)/checksPerTimeout, shortestCheck), longestCheck)
			for slot := range layout.Slots {
				m.links[i].sentLogs[slot].entries = make([]entry, 0, codec.pieces())
			}
		}
	}
	return m, nil
}

// Rung reports whether the doorbell of a round that is not yet cleared has rung.
func (m *Machine) Rung() bool {
	return atomic.LoadUint32(&m.group.ControlBlock.At(0).Doorbells[m.next.Slot()]) == m.next.Tag()
}

// Send clears the rounds that have become ready, and starts all the writes that
// the rails have room for. It reports whether it did anything.
func (m *Machine) Send() bool {
	busy := m.noticesDue
	if busy || m.noticesRefused {
		m.noticesDue, m.noticesRefused = false, false
		for i := range m.links {
			m.sendNotices(&m.links[i])
		}
	}
	for m.Rung() && m.awaited() == nil {
		m.noteAbsence(m.next)
		m.next++
		m.node = round.Wait{Group: &m.group, Scope: layout.ScopeNode, Round: m.next}
		busy = true
	}
	busy = m.startRelays() || busy
	// The device leaves out the rows of a rank that has been evicted. So the active mask must
	// be read after the doorbell.
	m.dropMasked()
	// Each link gets one piece in a pass, so that a long message holds up no other.
	for more := true; more; {
		more = false
		for i := range m.links {
			if l := &m.links[(m.turn+i)%len(m.links)]; !l.down && (l.sending != m.next || l.toResend > 0) && m.serve(l) {
				more, busy = true, true
			}
		}
	}
	if busy {
		m.turn = (m.turn + 1) % max(len(m.links), 1)
	}
	return busy
}

// Handle takes in an event of the endpoint.
func (m *Machine) Handle(e transport.Event) {
	if uint(e.Peer) >= uint(len(m.byRank)) || m.byRank[e.Peer] == nil || uint(e.Rail) >= uint(len(m.byRank[e.Peer].rails)) {
		m.record(fmt.Errorf("the transport reported an event of rail %d to rank %d, which rank %d does not have", e.Rail, e.Peer, m.group.Rank))
		return
	}
	switch l := m.byRank[e.Peer]; e.Kind {
	case transport.Arrived:
		if isNotice(e.Tag) {
			m.handleNotice(l, decodeNotice(e.Tag))
		} else if !l.shut.has(e.Rail) && l.outdated {
			m.landedLate()
		} else if !l.shut.has(e.Rail) {
			m.receive(l, e.Rail, e.Tag)
		}
	case transport.Sent:
		if !isNotice(e.Tag) && !l.broken.has(e.Rail) {
			l.moved = true
			l.sent(e.Rail, e.Bytes, m.now)
		}
	case transport.Failed:
		m.failRail(l, e.Rail, e.Err)
	}
}

// fail stops sending over a link. What the peer has sent may still arrive.
func (m *Machine) fail(l *link, cause error) {
	l.down = true
	m.record(cause)
}

func (m *Machine) record(err error) { m.failure.CompareAndSwap(nil, &err) }

// Flushed reports whether the transport is done with every cleared round, on
// the links that are up.
func (m *Machine) Flushed() bool { return m.drained(false) }

// drained is Flushed, but may leave out the rows that are held back and all behind them.
func (m *Machine) drained(butHeld bool) bool {
	for i := range m.links {
		l, end := &m.links[i], m.next
		if butHeld && l.number > 0 && m.sendable(l) == 0 {
			end = l.sending
		}
		if !l.down && !l.flushed(end) {
			return false
		}
	}
	return true
}

func (l *link) flushed(next layout.Round) bool {
	return l.sending == next && l.writes == 0 && l.toResend == 0 && l.unsettled == 0
}

func (l *link) received(n layout.Round) bool { return int32(l.oldest-n) > 0 }

// dropGone stops sending to the ranks that have left or died.
func (m *Machine) dropGone() {
	gone := &m.group.ControlBlock.At(0).Gone
	for i := range m.links {
		l := &m.links[i]
		l.down = l.down || atomic.LoadUint32(&gone[l.rank/32])>>(l.rank%32)&1 != 0
	}
}

// Received reports whether a round's messages have arrived on the links that are up.
func (m *Machine) Received(n layout.Round) bool {
	for i := range m.links {
		if l := &m.links[i]; !l.down && !l.received(n) {
			return false
		}
	}
	return true
}

// Quiet reports whether every cleared round is over in both directions, on the
// links that are up. Nobody then waits for this rank to use the network.
func (m *Machine) Quiet() bool {
	return !m.noticesDue && m.relaying.Round == m.next && m.Flushed() && m.Received(m.next-1)
}

// Failure returns the first failure of a link that no other rail has made up for,
// or nil. A peer that hangs up is none: the control plane knows whether it has left
// or died.
func (m *Machine) Failure() error {
	if err := cmp.Or(m.failure.Load(), m.railFailure.Load()); err != nil {
		return *err
	}
	return nil
}

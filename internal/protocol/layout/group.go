package layout

import "github.com/shunter-ep/shunter/internal/sys/mem"

// Group is one rank's view of its group. A graph keeps the one with which it was
// captured, so all that a kernel reads of it is fixed at set-up. What a recovery
// changes lies behind the pointers.
type Group struct {
	Rank, Ranks int32
	Node        int32
	Nodes       int32 `one_node:"1"`
	// NodeSize counts the ranks of this rank's node, the lost ones too.
	NodeSize int32
	// LinkCount counts this rank's links, and ChannelCount the ranks that it relays
	// for. These two are for the host; kernels find them in the State.
	LinkCount, ChannelCount int32
	// LinkRoom bounds both, whichever ranks are lost.
	LinkRoom int32
	// Shrinks is set if the host may evict ranks from the active mask during a round.
	Shrinks int32 `one_node:"0"`
	// Gated is set when a stream wait that the host opens precedes each wait.
	Gated     int32 `one_node:"0"`
	TimeoutNs int64
	// PlanPrefix has the bits above Named in the name of every plan that this group makes. It
	// differs from group to group, so no two groups' plans pass for the same.
	PlanPrefix uint64
	// SlotBytes and WireBytes are the sizes of one slot's two parts: what the
	// ranks of a node exchange, and what the network reads and writes.
	SlotBytes, WireBytes int64
	// RelayBytes is the size of each relay buffer. They follow the slots.
	RelayBytes int64
	// Streams is set if devices use the rows of a message while its other rows are on their way.
	// The nodes are then of one size, and have consecutive ranks.
	Streams int32 `one_node:"0"`
	// Mirrored is 0 outside benchmarks. Otherwise this is rank 0, and it also plays the part of each
	// rank that reads its packets.
	Mirrored int32 `one_node:"0"`
	// LinkPace is 0 outside benchmarks. Otherwise kernels hold back so that PaceBytes to or
	// from the node's other ranks take that many ticks.
	LinkPace uint64

	Peers   mem.Ptr[Peer]   // by rank
	Members mem.Ptr[int32]  // the ranks of this node, ascending
	Links   mem.Ptr[Link]   // ascending by rank
	Windows mem.Ptr[Window] // by index in the node; written by a wait
	State   mem.Ptr[State]
	// Recorder is set by a device for its own use.
	Recorder mem.Ptr[Recorder]

	ControlBlock    mem.Ptr[ControlBlock]
	LinkMailbox     mem.Ptr[Mailbox]        // by link, then slot
	SendDescriptors mem.Ptr[SendDescriptor] // by link, then slot
	Counts          mem.Ptr[int32]          // rows per local expert, after a count
}

// A paced link counts time in ticks, of which a nanosecond has 1 << LinkTickShift.
const (
	LinkTickShift = 8
	PaceBytes     = 1 << 16
)

// Peer says where this rank finds another rank's tokens, or its own. That of a
// lost rank has no slots, and the control block's bin for its mailboxes.
type Peer struct {
	// Slots and Wire are the first slot of Via.
	Slots, Wire mem.Addr
	// Mailbox is where the peer's headers appear, by slot. Post is where this
	// rank puts its own for a peer of its node.
	Mailbox, Post mem.Ptr[Mailbox]
	// LinkMailbox is as in the Group of a peer of this node.
	LinkMailbox mem.Ptr[Mailbox]
	Node        int32
	// Local is the peer's index in its node.
	Local int32
	// Via is the rank of this node that holds the peer's tokens: the peer
	// itself, or its relay.
	Via int32
	// Channel is the peer's index among the ranks that Via relays for, or -1.
	Channel int32
	// Role, in a mirrored group, is the rank whose rows in the peer's packet stand for this rank's.
	Role int32
	_    int32
}

// Link is a rank of another node with which this rank exchanges one message in
// every round, whatever the call, because one of the two relays for the other, or may.
type Link struct {
	Rank, Node int32
	// Channel is the other rank's relay channel here, or -1 if this rank cannot be its relay.
	Channel int32
	// MyChannel is this rank's relay channel there, or -1 if the other cannot be its relay.
	MyChannel int32
	// MyIndex is this link's position among the other rank's, and MyStaging the staging buffer in
	// which that rank receives the rows that this node returns.
	MyIndex, MyStaging int32
}

// Window is where a rank of this node keeps a call's rows in a shared buffer.
type Window struct {
	Rows, Scales mem.Addr
}

// CallStates is the number of calls whose progress the device can keep apart.
const CallStates = 64

// Counters is the number of words over which a count of bytes is spread.
const Counters = 128

// State is a rank's private words on the device. They live there because the
// replay of a graph runs no host code.
type State struct {
	// Next is the round of the next send.
	Next Round
	// Broken is set by the first failure that is not a refusal.
	Broken uint32
	// These two are as in the host's Group.
	LinkCount, ChannelCount int32
	// ActiveMask is the control block's, as the latest wait found it.
	ActiveMask ActiveMask
	// PeerBytes counts what this rank has read from or written to the memory
	// of other ranks of its node. Blocks add to different counters, so as not to queue.
	PeerBytes  [Counters]uint64
	CallStates [CallStates]CallState
	// Writers are by the slot that each was writing to.
	Writers [Slots]Writer
	// LinkClock is the tick until which a paced link is busy.
	LinkClock uint64
	Early     Early
	Arriving  Arriving
	Relays    [RelayBuffers]Relay
}

// MaxChunks is the most chunks in which an early return says how far it has got.
const MaxChunks = 32

// EarlyPatienceNs is how long an early sum waits for any rank to get further.
const EarlyPatienceNs = 3_000_000

// Early carries the progress of a wave's early part to the steps that do the rest.
type Early struct {
	// BeginNs is when the next step that leaves a stamp counts as begun.
	BeginNs int64
	// An early sum begins with the token numbered First, and leaves those from Unsummed on.
	// Taken counts the pieces that it has drawn.
	First, Unsummed, Taken uint32
	// Awaited is the rank that it saw missing last once this rank's return had ended, or -1.
	Awaited int32
	// Left counts, by chunk, the warps of a return that have left it.
	Left [MaxChunks]uint32
}

// Arriving is what a wait tells the step that runs beside it.
type Arriving struct {
	// Readers counts the blocks of a deliver that are running, and has ArrivingFailed once the wait has failed.
	Readers uint32
	// Returned is the least progress of the node's returns, or ArrivingFailed.
	Returned uint32
	// Cleared has twice the round, plus one, once the State says whether a deliver or a sum may go on.
	Cleared uint32
	_       uint32
	// Entries has, by source, the entries of its packet that have come.
	Entries [MaxRanks]uint32
}

// ArrivingFailed is above every count.
const ArrivingFailed = 1 << 31

// RelayBuffers is the number of buffers in which relays collect rows. The rounds use them in turn. Two
// are enough, since a rank tags a round for its node only after its relay.
const RelayBuffers = 2

// Relay is the state of a round's relay on a GPU.
type Relay struct {
	// Owner is the round, times RelayOwners, plus one of those.
	Owner uint32
	// Finished and Taken are as in a CallState.
	Finished, Taken uint32
	// Ended is the Owner of the latest relay that has ended.
	Ended uint32
	// Summed counts the pieces that are done, by link and then by chunk.
	Summed [MaxRanks]uint32
	// Deferred has the Params of the return, if the relay may run outside the caller's steps.
	Deferred [160]uint64
}

// The kernels that can have taken a round's relay on.
const (
	RelayByNone = iota + 1
	RelayByStep
	RelayByProxy
	RelayOwners
)

// Moved returns the sum of PeerBytes.
func (s *State) Moved() (bytes int64) {
	for _, part := range s.PeerBytes {
		bytes += int64(part)
	}
	return bytes
}

// CallState carries a call's progress from its send half to its receive half.
type CallState struct {
	// Rounds holds the rounds of the two latest waves, by the wave's parity.
	Rounds [2]Round
	// Stopped is set when the call has failed. Its later steps then move
	// nothing and use no round.
	Stopped uint32
	// Waves is the number that the call needs, after a wait of ScopeHeaders.
	Waves int32
	// Finished counts the blocks of a kernel that have ended.
	Finished uint32
	// Taken counts the items of a kernel that its warps have begun. Up to three kernels run at once.
	Taken [3]uint32
	// Changed has the complement of the first choice whose id a combine has found changed, or 0.
	Changed uint32
	_       uint32
}

// Slot returns the address of the part of a peer's slot that its node shares.
func (g *Group) Slot(p *Peer, r Round) mem.Addr {
	return p.Slots.Add(int64(r.Slot()) * g.SlotBytes)
}

// Wire returns the address of the part of a peer's slot that faces the network.
func (g *Group) Wire(p *Peer, r Round) mem.Addr {
	return p.Wire.Add(int64(r.Slot()) * g.WireBytes)
}

// Other returns the index of a node among the nodes other than from.
func Other(node, from int32) int64 {
	if node > from {
		return int64(node - 1)
	}
	return int64(node)
}

// Package transport defines how ranks on different nodes move bytes. There is
// one operation: a one-sided write whose arrival, with a small tag, is reported
// to the receiver. No order is promised between two writes.
//
// Package choose picks a transport and connects it. The transports themselves
// are in tcp, verbs and fabric, and faulty wraps any of them in misbehaviour.
package transport

import (
	"errors"
	"time"

	"github.com/shunter-ep/shunter/internal/sys/mem"
)

const (
	// TagBits is the width of a Tag. The other bits of a NIC's 4-byte immediate
	// name the sender.
	TagBits = 21
	// MaxTag is the largest Tag.
	MaxTag Tag = 1<<TagBits - 1
	// MaxPeers is the most peers that one rank can have.
	MaxPeers = 1 << (32 - TagBits)
	// MaxRails is the most rails between two ranks.
	MaxRails = 32
	// MaxRegions is the most regions that one rank can register.
	MaxRegions = 64
	// MaxWriteBytes is the size of the largest write, which every NIC takes whole.
	MaxWriteBytes = 8 << 20
)

var (
	// ErrFull says that a link's queue has no room. Nothing was sent; call Poll
	// and try again. It is never wrapped.
	ErrFull = errors.New("the link's queue is full")
	// ErrRefused marks a write that names no link or lies outside a region.
	// Nothing of it lands.
	ErrRefused = errors.New("write refused")
	// ErrPeerClosed marks the failure of a link whose other end was closed or
	// died. It comes after every arrival from that link, and is a fault only if
	// the caller still needs the peer.
	ErrPeerClosed = errors.New("the peer closed the link")
	// ErrClosed is returned by a Write after Close.
	ErrClosed = errors.New("the endpoint is closed")
)

// Tag is the caller's name for a write, from 0 to MaxTag.
type Tag uint32

// Region is memory that writes may read and fill. It must stay mapped until
// the endpoint is closed.
type Region struct {
	Addr  mem.Addr
	Bytes int64
	// GPU says that Addr is an address on the CUDA device number Ordinal.
	GPU     bool
	Ordinal int
	// DmabufFD, for GPU memory only, is a dma-buf whose first byte is Addr, or
	// -1 to register through the nvidia-peermem module. The caller closes it.
	DmabufFD int
	// ExportForPCIe, if not nil, returns another dma-buf of GPU memory, which a NIC
	// reaches over PCIe even where the GPU is joined to its CPU by C2C. The transport
	// closes it.
	ExportForPCIe func() (fd int, err error)
}

// Place is a position in a registered region.
type Place struct {
	Region int
	Offset int64
}

// Write asks for Bytes, which may be 0, to be copied from Src on this rank to
// Dst on the rank Peer. Rail is an index into Rails(Peer).
type Write struct {
	Peer, Rail int
	Src, Dst   Place
	Bytes      int64
	Tag        Tag
}

// Kind says what an Event reports.
type Kind uint8

const (
	// Arrived says that Peer's write Tag, which took Rail, is visible in its
	// destination.
	Arrived Kind = iota + 1
	// Sent says that the source of the write with this Peer, Rail, Tag and Bytes
	// may be reused. It does not say that the write has arrived.
	Sent
	// Failed says, once, that the link Peer, Rail is dead because of Err. Its
	// unfinished writes get no Sent and may or may not land, and later writes to
	// it return an error. A dead peer need not cause this event.
	Failed
)

// Event is something that Poll found. Kind says which fields are set.
type Event struct {
	Kind       Kind
	Tag        Tag
	Peer, Rail int
	Bytes      int64
	Err        error
}

// Rail describes one link to a peer. Both ends number the links alike.
type Rail struct {
	// Name gives the local and the remote port, as "mlx5_0:1 to mlx5_2:1".
	Name string
	// Speed is positive, and meaningful only beside the peer's other rails.
	Speed float64
	// Paths is the number of queues, such as queue pairs, over which the rail spreads
	// its writes. It takes that many writes at once to fill the rail. 0 means 1.
	Paths int
}

// Endpoint is one rank's connections. One goroutine at a time may use it, apart
// from Wake and Rails. Bytes move in either direction only while that goroutine
// keeps calling Poll. Write, Poll, Sleep and Wake allocate nothing in the steady
// state.
type Endpoint interface {
	// Write starts a write and never blocks. After a nil result the source must
	// not change until the Sent event.
	Write(w Write) error
	// Poll makes progress without blocking, fills the front of events and
	// returns their number.
	Poll(events []Event) int
	// Sleep blocks until Poll may have work, Wake is called or the timeout
	// passes. It may return early.
	Sleep(timeout time.Duration)
	// Wake ends the current Sleep, or else the next one. Any goroutine may call
	// it at any time, even after Close.
	Wake()
	// Rails lists the links to a peer, and is empty for any other rank. The
	// caller must not change the result.
	Rails(peer int) []Rail
	// Shut fails a link with the given cause, unless it has failed before. After a
	// nil result nothing more lands from it, though writes that have landed may yet
	// be reported. A transport that cannot shut one link fails all those of its port.
	Shut(peer, rail int, cause error) error
	// Close frees everything, and afterwards no region is touched. It waits for no
	// peer. Writes that were reported Sent still arrive. A second Close does nothing.
	Close() error
}

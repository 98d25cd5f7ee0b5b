// Package link holds what all transports share: the collective set-up, the
// pairing of ports into links, the test write over each link, and the checks on
// every write. A transport supplies a Driver and gets a transport.Endpoint.
package link

import (
	"context"
	"fmt"
	"time"

	"github.com/shunter-ep/shunter/internal/network/transport"
)

// Driver is a transport that has chosen this rank's ports. It holds no resource.
type Driver interface {
	// Ports lists at least one port.
	Ports() []Port
	// TryGPU registers and releases GPU memory on every port.
	TryGPU(trial transport.Region) error
	// Open makes the local half of every link. It does not wait for any peer.
	Open(layout *Layout) (Device, error)
}

// Device is an open transport. Set-up calls PeerInfo, Join and Start, and between
// them waits for all ranks. Close may come at any point, and comes once. The
// other methods are those of transport.Endpoint.
type Device interface {
	// PeerInfo returns what peers need to reach this device.
	PeerInfo() ([]byte, error)
	// Join connects the links, given the result of PeerInfo for each of Layout.Peers.
	// It returns a reply for those peers, which may be nil. Join and Start report a
	// link that cannot be connected with Layout.Fail, if the others can do without it.
	Join(ctx context.Context, infos [][]byte) (reply []byte, err error)
	// Start readies the data path, given the reply of each of Layout.Peers.
	Start(replies [][]byte) error
	// Post starts a write that lies within its regions, on a link that has not
	// failed. It returns nil or transport.ErrFull; faults become events.
	Post(l *Link, w transport.Write) error
	// Progress moves bytes without blocking, and adds to Layout.Events.
	Progress()
	Sleep(timeout time.Duration)
	Wake()
	// Shut keeps anything more from landing from a link that has failed.
	Shut(l *Link) error
	Close() error
}

// Port is a local end of links.
type Port struct {
	Name string
	// Speed is in Gb/s, or 1 where it is unknown.
	Speed float64
	// Paths is as in transport.Rail. A link has the lesser number of its two ports.
	Paths int
	// Position is the port's place among those of its host, or 0 where that is unknown.
	Position int
}

// Layout is one rank's regions, peers and links.
type Layout struct {
	Job transport.Job
	// Regions are the caller's, and then the host region for the test writes.
	Regions []transport.Region
	// Peers are in rising order of rank, and Links by peer and then by rail.
	Peers []*Peer
	Links []*Link
	// Events holds what Poll has yet to return.
	Events Queue[transport.Event]
}

// Peer is a rank that this one is linked to.
type Peer struct {
	Rank int
	// Index is its position among this rank's peers, and RemoteIndex is this
	// rank's position among its peers.
	Index, RemoteIndex int
	Links              []*Link

	regionBytes []int64
	rails       []transport.Rail
	// probeOffset is where the test write of rail 0 goes on the peer.
	probeOffset int64
}

// Link joins a local port to a port of a peer.
type Link struct {
	Peer *Peer
	// Index is the position in Layout.Links, and Rail that in Peer.Links.
	Index, Rail      int
	Port, RemotePort int
	// Paths is as in transport.Rail, and at least 1.
	Paths int
	// Err is set once the link has failed.
	Err error

	// pairing is the link's Rail if no link were left out. crosses is set if its two
	// ports have different positions.
	pairing int
	crosses bool
}

// String names the link for an error.
func (l *Link) String() string {
	return fmt.Sprintf("rail %d to rank %d (%s)", l.Rail, l.Peer.Rank, l.Peer.rails[l.Rail].Name)
}

// Arrived reports a write over l that is visible in its destination.
func (y *Layout) Arrived(l *Link, tag transport.Tag) {
	y.Events.Push(transport.Event{Kind: transport.Arrived, Peer: l.Peer.Rank, Rail: l.Rail, Tag: tag})
}

// Sent reports a write whose source is free, unless its link has failed.
func (y *Layout) Sent(l *Link, tag transport.Tag, bytes int64) {
	if l.Err == nil {
		y.Events.Push(transport.Event{Kind: transport.Sent, Peer: l.Peer.Rank, Rail: l.Rail, Tag: tag, Bytes: bytes})
	}
}

// Fail marks l as dead and reports it, the first time only.
func (y *Layout) Fail(l *Link, cause error) {
	if l.Err == nil {
		l.Err = fmt.Errorf("%v: %w", l, cause)
		y.Events.Push(transport.Event{Kind: transport.Failed, Peer: l.Peer.Rank, Rail: l.Rail, Err: l.Err})
	}
}

// Within reports whether bytes at offset fit in a region of regionBytes. No
// values make it overflow.
func Within(offset, bytes, regionBytes int64) bool {
	return offset >= 0 && bytes >= 0 && offset <= regionBytes && bytes <= regionBytes-offset
}

package cluster

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/shunter-ep/shunter/internal/control/auth"
	"github.com/shunter-ep/shunter/internal/control/frame"
	"github.com/shunter-ep/shunter/internal/control/socket"
	"github.com/shunter-ep/shunter/internal/sys/clock"
	"github.com/shunter-ep/shunter/internal/sys/limits"
	"github.com/shunter-ep/shunter/internal/sys/nofork"
)

const (
	// fanOut is the number of children that a rank has in the tree.
	fanOut = 4
	// lingerTimeout bounds the wait for a neighbour to take a link's last bytes.
	lingerTimeout = 2 * time.Second
)

// A mesh is one rank's links to its neighbours. It forwards parts along the tree and
// gossip along every link, and records both in the gossip state.
type mesh struct {
	rank, size        int
	secret            auth.Secret
	gossip            *gossip
	server            *socket.Server
	heartbeatInterval time.Duration
	// These are set before connect: where every rank listens, the ranks that are not
	// lost, and this one's index among those.
	peers    []netip.AddrPort
	order    []int
	position int

	life    context.Context // It ends when close begins.
	end     context.CancelFunc
	running sync.WaitGroup

	// mu is held from recording gossip until it has been queued on every link. So a rank that
	// closes has forwarded all that it knows, and a new link misses nothing.
	mu         sync.Mutex
	links      map[*link]struct{}
	missed     map[int]int // Each watched rank's heartbeats that have fallen due since its last.
	closing    bool
	handedOver bool // A rank that stays has read that this one has closed.
}

func openMesh(address netip.Addr, rank, size int, secret auth.Secret, g *gossip, heartbeatInterval time.Duration) (*mesh, error) {
	listener, err := nofork.Listen("tcp", netip.AddrPortFrom(address, 0).String())
	if err != nil {
		return nil, err
	}
	m := &mesh{rank: rank, size: size, secret: secret, gossip: g, heartbeatInterval: heartbeatInterval, links: map[*link]struct{}{}, missed: map[int]int{}}
	m.life, m.end = context.WithCancel(context.Background())
	m.server = socket.Serve(listener, m.accept)
	return m, nil
}

func (m *mesh) address() netip.AddrPort { return m.server.Listener.Addr().(*net.TCPAddr).AddrPort() }

// linkPurpose names the rank that listens, since a port that a rank gave up may
// have passed to another of the group.
func linkPurpose(rank int) string { return fmt.Sprintf("control link to rank %d", rank) }

// connect links this rank to its parent and its successor. The tree is whole once
// that has returned on every rank.
func (m *mesh) connect(ctx context.Context, hosts hostNames) error {
	connect := func(peer int, role linkRole) (*link, error) {
		l, err := m.dial(ctx, peer, role)
		if err != nil {
			return nil, fmt.Errorf("cannot reach %s at %v: %w", hosts.one(peer), m.peers[peer],
				limits.Advise(err, "check the firewall, or choose an interface with NCCL_SOCKET_IFNAME"))
		}
		return l, nil
	}
	if len(m.order) == 1 {
		return nil
	}
	if m.position > 0 {
		if _, err := connect(m.order[(m.position-1)/fanOut], treeLink); err != nil {
			return err
		}
	}
	first, err := connect(m.after(1), ringLink)
	if err != nil {
		return err
	}
	m.expectHeartbeat(m.after(1))
	m.running.Go(func() { m.keepRing(first) })
	m.running.Go(m.runHeartbeats)
	return nil
}

// dial returns a running link that the peer has already added to its mesh.
func (m *mesh) dial(ctx context.Context, peer int, role linkRole) (*link, error) {
	var first frame.Frame
	conn, err := socket.Dial(ctx, "tcp", m.peers[peer].String(), func(conn net.Conn) (err error) {
		if err = auth.Dial(conn, m.secret, linkPurpose(peer)); err != nil {
			return err
		}
		if err = frame.Write(conn, frame.Frame{Kind: frame.Link, Rank: m.rank, Number: uint64(role)}); err != nil {
			return err
		}
		first, err = frame.Read(conn, m.size)
		return err
	})
	if err != nil {
		return nil, err
	}
	l := newLink(conn, peer, role)
	if err := m.receive(l, first); err != nil {
		conn.Close()
		return nil, err
	}
	m.add(l)
	m.running.Go(func() { m.run(l, true) })
	return l, nil
}

func (m *mesh) accept(ctx context.Context, conn net.Conn) {
	if auth.Accept(conn, m.secret, linkPurpose(m.rank)) != nil {
		return
	}
	f, err := frame.Read(conn, m.size)
	if err != nil || f.Kind != frame.Link || f.Rank == m.rank || linkRole(f.Number) > extraLink {
		return
	}
	socket.LiftDeadline(ctx)
	l := newLink(conn, f.Rank, linkRole(f.Number))
	l.watcher, l.mayEnd = l.role != treeLink, l.role == extraLink
	m.add(l)
	m.run(l, false)
}

// add puts l into the mesh, and sends over it the ranks that have gone and then all gossip
// entries.
func (m *mesh) add(l *link) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.links[l] = struct{}{}
	gone, _ := m.gossip.gone()
	l.send(m.gossip.appendEntries(statusFrame(gone).AppendTo(nil)))
	if m.closing {
		l.finish()
		clock.SetDeadline(l.conn.SetDeadline, lingerTimeout)
	}
}

// run serves l until it ends. heard says whether the peer has sent a frame on it.
// Until then the peer may drop the link, and its end proves nothing.
func (m *mesh) run(l *link, heard bool) {
	var writing sync.WaitGroup
	writing.Go(l.write)
	for in := bufio.NewReader(l.conn); ; heard = true {
		if takeHeartbeat(in) {
			l.heartbeats.Add(1)
			m.noteHeartbeat(l.peer)
			continue
		}
		f, err := frame.Read(in, m.size)
		if err != nil || m.receive(l, f) != nil {
			break
		}
	}

	m.mu.Lock()
	switch {
	case !heard || l.mayEnd || !m.gossip.isPresent(l.peer):
	case m.closing:
		// The peer has read that this rank has closed, and has hung up without closing itself.
		m.handedOver = true
	default:
		m.spreadLocked(l, status{rank: l.peer, state: dead})
	}
	m.mu.Unlock()

	l.finish()
	defer clock.SetDeadline(l.conn.SetWriteDeadline, lingerTimeout)()
	writing.Wait()
	l.conn.Close()
	m.mu.Lock()
	delete(m.links, l)
	m.mu.Unlock()
	close(l.done)
}

func (m *mesh) receive(from *link, f frame.Frame) error {
	switch {
	case f.Kind == frame.Statuses:
		statuses, err := parseStatuses(f.Body, m.size)
		m.spread(from, statuses...)
		return err
	case f.Kind == frame.Part && from.role == treeLink && f.Rank != m.rank && len(f.Body) > 0:
		// Forwarding comes first, since this rank may close once its collective is complete.
		m.relay(f, from)
		m.gossip.post(f.Number, f.Rank, f.Body)
		return nil
	case f.Kind == frame.Suspicion || f.Kind == frame.Answer || f.Kind == frame.Readiness || (f.Kind == frame.Notice || f.Kind == frame.Evict || f.Kind == frame.Offer) && len(f.Body) > 0:
		m.flood(from, f)
		return nil
	default:
		return f.Unexpected()
	}
}

// relay sends a part over every link of the tree but from.
func (m *mesh) relay(f frame.Frame, from *link) {
	var encoded []byte
	m.mu.Lock()
	defer m.mu.Unlock()
	for l := range m.links {
		if l.role == treeLink && l != from {
			if encoded == nil {
				encoded = f.AppendTo(nil)
			}
			l.send(encoded)
		}
	}
}

// spread records statuses, and sends those that were not yet known over every link but
// from.
func (m *mesh) spread(from *link, statuses ...status) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.spreadLocked(from, statuses...)
}

func (m *mesh) spreadLocked(from *link, statuses ...status) {
	var taken []status
	for _, s := range statuses {
		// A rank ignores what others say of its own status.
		if from == nil || s.rank != m.rank {
			taken = append(taken, s)
		}
	}
	fresh := m.gossip.learn(taken...)
	if len(fresh) == 0 {
		return
	}
	encoded := statusFrame(fresh).AppendTo(nil)
	for l := range m.links {
		if l != from {
			l.send(encoded)
		}
	}
}

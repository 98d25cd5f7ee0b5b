package cluster

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/shunter-ep/shunter/internal/control/auth"
	"github.com/shunter-ep/shunter/internal/control/frame"
	"github.com/shunter-ep/shunter/internal/control/socket"
	"github.com/shunter-ep/shunter/internal/protocol/membership"
	"github.com/shunter-ep/shunter/internal/sys/clock"
	"github.com/shunter-ep/shunter/internal/sys/nofork"
)

// A listener is the port at which a rank can be reached until it closes the group, in
// every epoch. It runs the rank's membership.Node, and supplies that node with connections
// and the time.
type listener struct {
	rank         int
	key          groupKey
	secret       auth.Secret
	dialListener listenerDialer
	address      string
	// origin is when the node's time began.
	origin clock.Time
	// server is nil for a group from Local, whose listeners are in localListeners.
	server *socket.Server

	life    context.Context // It ends when close begins.
	end     context.CancelFunc
	running sync.WaitGroup

	// mu guards the rest, and the queues of the node's connections.
	mu    sync.Mutex
	node  *membership.Node
	timer *clock.Timer
	// changed is closed and replaced whenever the node has been used.
	changed chan struct{}
	// unwritten counts the messages that open connections have yet to write.
	unwritten int
	// encoded is the frame of the message sent last, which may go to many ranks.
	last    *membership.Message
	encoded []byte
	// nextMembers are the members of the next epoch of a group from Local.
	nextMembers []*Member
}

// A groupKey is what a group's secret is derived from.
type groupKey struct {
	Nonce string
	// Keyed is set if the job's secret goes into the group's secret too.
	Keyed bool
}

func (k groupKey) secret(job string) auth.Secret {
	if !k.Keyed {
		job = ""
	}
	return auth.ParseSecret(job).Derive(k.Nonce)
}

const localPrefix = "local "

var localListeners sync.Map // It maps an address to a *listener.

// newListener returns a listener that can dial others, and does not listen yet.
func newListener(cfg Config, key groupKey) *listener {
	l := &listener{rank: cfg.Rank, key: key, secret: key.secret(cfg.Secret), dialListener: dialListener, origin: clock.Now(), changed: make(chan struct{})}
	l.life, l.end = context.WithCancel(context.Background())
	l.node = membership.NewNode(cfg.Rank, cfg.Size, l.dial)
	return l
}

// listen opens the port at an address. If the address is not valid, the listener can be
// reached only within this process. A second call does nothing.
func (l *listener) listen(at netip.Addr) error {
	switch {
	case l.address != "":
	case !at.IsValid():
		l.address = localPrefix + rand.Text()
		localListeners.Store(l.address, l)
	default:
		port, err := nofork.Listen("tcp", netip.AddrPortFrom(at, 0).String())
		if err != nil {
			return err
		}
		l.address, l.server = port.Addr().String(), socket.Serve(port, l.answer)
	}
	return nil
}

// use calls f, which may use the node, and then sets the timer for the node's next Tick.
func (l *listener) use(f func(now time.Duration)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	now := clock.Since(l.origin)
	f(now)
	close(l.changed)
	l.changed = make(chan struct{})
	switch wake := l.node.Wake(); {
	case wake == membership.Never || l.life.Err() != nil:
		if l.timer != nil {
			l.timer.Stop()
		}
	case l.timer == nil:
		l.timer = clock.AfterFunc(wake-now, func() { l.use(l.node.Tick) })
	default:
		l.timer.Reset(wake - now)
	}
}

// await waits until done, which may read the node's state, reports true.
func (l *listener) await(ctx context.Context, done func() bool) error {
	for {
		l.mu.Lock()
		ok, changed := done(), l.changed
		l.mu.Unlock()
		if ok {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-l.life.Done():
			return ErrClosed
		}
	}
}

// spawn runs f in the background, unless the listener is closing.
func (l *listener) spawn(f func()) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.life.Err() != nil {
		return false
	}
	l.running.Go(f)
	return true
}

// flushTime is how long a listener that closes waits for its last messages to leave.
const flushTime = 200 * time.Millisecond

func (l *listener) close() {
	flushing, cancel := clock.WithTimeout(context.Background(), flushTime)
	defer cancel()
	_ = l.await(flushing, func() bool { return l.unwritten == 0 }) // Those who miss a message ask again.
	l.use(func(time.Duration) { l.end() })
	if localListeners.Delete(l.address); l.server != nil {
		l.server.Close()
	}
	l.running.Wait()
}

func (l *listener) current() membership.View {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.node.View()
}

// install begins an epoch that has this rank.
func (l *listener) install(v membership.View, m *Member) {
	l.use(func(time.Duration) { l.node.Install(v, func(rank int) bool { return m.Evicted(rank) != nil }) })
}

// listenerPurpose is what the handshake proves. It names the rank, because a port that one
// rank has given up may have passed to another.
func listenerPurpose(rank int) string { return fmt.Sprintf("the listener of rank %d", rank) }

// A listenerDialer connects to a rank's listener. Tests replace it to break the network.
type listenerDialer func(ctx context.Context, secret auth.Secret, rank int, address string) (net.Conn, error)

// dialListener connects to a rank's listener.
func dialListener(ctx context.Context, secret auth.Secret, rank int, address string) (net.Conn, error) {
	handshake := func(conn net.Conn) error { return auth.Dial(conn, secret, listenerPurpose(rank)) }
	if !strings.HasPrefix(address, localPrefix) {
		return socket.Dial(ctx, "tcp", address, handshake)
	}
	found, _ := localListeners.Load(address)
	l, open := found.(*listener)
	ours, theirs := net.Pipe()
	open = open && l.spawn(func() {
		defer theirs.Close()
		defer context.AfterFunc(l.life, func() { theirs.Close() })()
		l.answer(l.life, theirs)
	})
	if !open {
		return nil, syscall.ECONNREFUSED
	}
	if err := socket.During(ctx, ours, func() error { return handshake(ours) }); err != nil {
		ours.Close()
		return nil, err
	}
	return ours, nil
}

// answer serves a connection that another rank has made.
func (l *listener) answer(ctx context.Context, conn net.Conn) {
	if auth.Accept(conn, l.secret, listenerPurpose(l.rank)) == nil {
		l.newConn().serve(ctx, conn)
	}
}

// jsonFrame is for types that cannot fail to be encoded.
func jsonFrame(kind frame.Kind, value any) frame.Frame {
	body, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return frame.Frame{Kind: kind, Body: body}
}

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
	"github.com/shunter-ep/shunter/internal/protocol/membership"
	"github.com/shunter-ep/shunter/internal/sys/clock"
	"github.com/shunter-ep/shunter/internal/sys/nofork"
)

// A door is the port at which a rank can be found for as long as it has not closed the
// group, whatever has become of its member. It runs the rank's membership.Node, and gives
// that its connections and its clock.
type door struct {
	rank    int
	key     groupKey
	secret  auth.Secret
	knock   knocker
	address string
	// origin is when the node's time began.
	origin clock.Time
	// server is nil for a group from Local, whose doors are in localDoors.
	server *server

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
	// offspring are the members of the next epoch of a group from Local.
	offspring []*Member
}

// A groupKey gives a group's secret.
type groupKey struct {
	Nonce string
	// Keyed is set if that takes the job's secret too.
	Keyed bool
}

func (k groupKey) secret(job string) auth.Secret {
	if !k.Keyed {
		job = ""
	}
	return auth.ParseSecret(job).Derive(k.Nonce)
}

const localPrefix = "local "

var localDoors sync.Map // of *door, by address

// newDoor returns a door that can dial others, and does not listen yet.
func newDoor(cfg Config, key groupKey) *door {
	d := &door{rank: cfg.Rank, key: key, secret: key.secret(cfg.Secret), knock: knock, origin: clock.Now(), changed: make(chan struct{})}
	d.life, d.end = context.WithCancel(context.Background())
	d.node = membership.NewNode(cfg.Rank, cfg.Size, d.dial)
	return d
}

// listen opens the door at an address, or within this process if that is not valid. It
// does nothing for a door that is open.
func (d *door) listen(at netip.Addr) error {
	switch {
	case d.address != "":
	case !at.IsValid():
		d.address = localPrefix + rand.Text()
		localDoors.Store(d.address, d)
	default:
		listener, err := nofork.Listen("tcp", netip.AddrPortFrom(at, 0).String())
		if err != nil {
			return err
		}
		d.address, d.server = listener.Addr().String(), serve(listener, d.answer)
	}
	return nil
}

// use calls f, which may use the node, and sets the timer by what the node then wants.
func (d *door) use(f func(now time.Duration)) {
	d.mu.Lock()
	defer d.mu.Unlock()
	now := clock.Since(d.origin)
	f(now)
	close(d.changed)
	d.changed = make(chan struct{})
	switch wake := d.node.Wake(); {
	case wake == membership.Never || d.life.Err() != nil:
		if d.timer != nil {
			d.timer.Stop()
		}
	case d.timer == nil:
		d.timer = clock.AfterFunc(wake-now, func() { d.use(d.node.Tick) })
	default:
		d.timer.Reset(wake - now)
	}
}

// await waits until done, which may read the node's state, reports true.
func (d *door) await(ctx context.Context, done func() bool) error {
	for {
		d.mu.Lock()
		ok, changed := done(), d.changed
		d.mu.Unlock()
		if ok {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-d.life.Done():
			return ErrClosed
		}
	}
}

// spawn runs f in the background, unless the door is closing.
func (d *door) spawn(f func()) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.life.Err() != nil {
		return false
	}
	d.running.Go(f)
	return true
}

// flushTime is how long a door that closes waits for its last messages to leave.
const flushTime = 200 * time.Millisecond

func (d *door) close() {
	flushing, cancel := clock.WithTimeout(context.Background(), flushTime)
	defer cancel()
	_ = d.await(flushing, func() bool { return d.unwritten == 0 }) // Those who miss a message ask again.
	d.use(func(time.Duration) { d.end() })
	if localDoors.Delete(d.address); d.server != nil {
		d.server.close()
	}
	d.running.Wait()
}

func (d *door) current() membership.View {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.node.View()
}

// adopt begins an epoch that has this rank.
func (d *door) adopt(v membership.View, m *Member) {
	d.use(func(time.Duration) { d.node.Install(v, func(rank int) bool { return m.Evicted(rank) != nil }) })
}

// doorPurpose names the rank, since a port that one gave up may have passed to another.
func doorPurpose(rank int) string { return fmt.Sprintf("the door of rank %d", rank) }

// A knocker is a way to the doors.
type knocker func(ctx context.Context, secret auth.Secret, rank int, address string) (net.Conn, error)

// knock connects to a rank's door.
func knock(ctx context.Context, secret auth.Secret, rank int, address string) (net.Conn, error) {
	greet := func(conn net.Conn) error { return auth.Dial(conn, secret, doorPurpose(rank)) }
	if !strings.HasPrefix(address, localPrefix) {
		return dial(ctx, "tcp", address, greet)
	}
	found, _ := localDoors.Load(address)
	d, open := found.(*door)
	ours, theirs := net.Pipe()
	open = open && d.spawn(func() {
		defer theirs.Close()
		defer context.AfterFunc(d.life, func() { theirs.Close() })()
		d.answer(d.life, theirs)
	})
	if !open {
		return nil, syscall.ECONNREFUSED
	}
	if err := during(ctx, ours, func() error { return greet(ours) }); err != nil {
		ours.Close()
		return nil, err
	}
	return ours, nil
}

// answer serves a connection that another rank has made.
func (d *door) answer(ctx context.Context, conn net.Conn) {
	if auth.Accept(conn, d.secret, doorPurpose(d.rank)) == nil {
		d.newConn().serve(ctx, conn)
	}
}

// jsonFrame is for types that cannot fail to be encoded.
func jsonFrame(kind frameKind, value any) frame {
	body, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return frame{kind: kind, body: body}
}

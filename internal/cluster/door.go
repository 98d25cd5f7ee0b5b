package cluster

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/shunter-ep/shunter/internal/auth"
	"github.com/shunter-ep/shunter/internal/nofork"
)

// A view is one epoch of a group: the time from its joining, or from a muster, to
// the next muster. It does not change once it has been handed on.
type view struct {
	Epoch uint64
	// Lost has the ranks that the epoch goes without, and Void those of them that
	// can never be going on with another side.
	Lost, Void []int
	// Doors and Hosts are those of each place's latest holder.
	Doors []string
	Hosts hostNames
}

func (v *view) has(rank int) bool { return !slices.Contains(v.Lost, rank) }

// A door is where a rank can be found for as long as it has not closed the group,
// whatever has become of its member. It says that the rank is alive, and chairs the
// muster of those who come to it.
type door struct {
	rank    int
	key     groupKey
	secret  auth.Secret
	address string
	// server is nil for a group from Local, whose doors are in localDoors.
	server *server

	life    context.Context // It ends when close begins.
	end     context.CancelFunc
	running sync.WaitGroup

	mu   sync.Mutex
	view view
	// member is this rank's in that epoch.
	member *Member
	// applying is set while this rank is in a muster. resigned takes away its vote
	// until one admits it.
	applying, resigned bool
	// queue has those who wait for this door to admit them. A chair runs for as long
	// as it is not nil, and looks at it again when it is poked.
	queue []*applicant
	poked chan struct{}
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

// openDoor listens at an address, or within this process if that is not valid.
func openDoor(at netip.Addr, rank int, key groupKey, secret auth.Secret) (*door, error) {
	d := &door{rank: rank, key: key, secret: secret, poked: make(chan struct{}, 1)}
	var listener net.Listener
	if at.IsValid() {
		var err error
		if listener, err = nofork.Listen("tcp", netip.AddrPortFrom(at, 0).String()); err != nil {
			return nil, err
		}
	}
	d.life, d.end = context.WithCancel(context.Background())
	if listener == nil {
		d.address = localPrefix + rand.Text()
		localDoors.Store(d.address, d)
	} else {
		d.address, d.server = listener.Addr().String(), serve(listener, d.answer)
	}
	return d, nil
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

func (d *door) close() {
	d.mu.Lock()
	d.end()
	d.mu.Unlock()
	if localDoors.Delete(d.address); d.server != nil {
		d.server.close()
	}
	d.running.Wait()
}

func (d *door) current() view {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.view
}

// adopt begins an epoch that has this rank.
func (d *door) adopt(v view, m *Member) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.view, d.member, d.resigned = v, m, false
}

// doorPurpose names the rank, since a port that one gave up may have passed to another.
func doorPurpose(rank int) string { return fmt.Sprintf("the door of rank %d", rank) }

// A knocker is a way to the doors.
type knocker func(ctx context.Context, secret auth.Secret, rank int, address string, first frame) (net.Conn, error)

// knock connects to a rank's door, and sends the first frame.
func knock(ctx context.Context, secret auth.Secret, rank int, address string, first frame) (net.Conn, error) {
	greet := func(conn net.Conn) error {
		if err := auth.Dial(conn, secret, doorPurpose(rank)); err != nil {
			return err
		}
		return writeFrame(conn, first)
	}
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

// answer serves one connection.
func (d *door) answer(_ context.Context, conn net.Conn) {
	if auth.Accept(conn, d.secret, doorPurpose(d.rank)) != nil {
		return
	}
	var claimants []int
	switch f, err := readFrame(conn, maxSize); {
	case err != nil:
	case f.kind == frameAsk || f.kind == frameResign && json.Unmarshal(f.body, &claimants) == nil:
		_ = writeFrame(conn, jsonFrame(frameReply, d.reply(f.number, claimants)))
	case f.kind == frameApply:
		d.receive(conn, f)
	}
}

// A reply is what a door says of its rank.
type reply struct {
	Resigned bool
	// View is there if its epoch is later than the one that was asked about.
	View *view `json:",omitempty"`
}

// reply answers a rank that is counting the votes of an epoch. A rank that has no
// later one, and is not itself applying, gives up its vote if it has been struck off,
// or to a claimant that its own epoch needs: that epoch is then over. Numbers alone
// would not show this, since the two sides of a partition count theirs apart.
func (d *door) reply(epoch uint64, claimants []int) reply {
	d.mu.Lock()
	defer d.mu.Unlock()
	if v := d.view; v.Epoch > epoch {
		return reply{View: &v}
	}
	needed := func(rank int) bool { return d.view.has(rank) && d.member != nil && d.member.Struck(rank) == nil }
	struck := d.member != nil && d.member.Struck(d.rank) != nil
	d.resigned = d.resigned || !d.applying && (struck || slices.ContainsFunc(claimants, needed))
	return reply{Resigned: d.resigned}
}

// jsonFrame is for types that cannot fail to be encoded.
func jsonFrame(kind frameKind, value any) frame {
	body, err := json.Marshal(value)
	if err != nil {
		panic(err)
	}
	return frame{kind: kind, body: body}
}

package cluster

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/shunter-ep/shunter/internal/control/auth"
	"github.com/shunter-ep/shunter/internal/control/fdpass"
	"github.com/shunter-ep/shunter/internal/protocol/membership"
)

// ErrClosed is returned by a collective call on a member that has been closed.
var ErrClosed = errors.New("this rank has closed the group")

// Member is one rank's place in one epoch of a group. Its collective calls must not overlap.
// Its other methods may be called from any goroutine at any time.
type Member struct {
	rank       int
	hosts      hostNames
	processes  []string // Ranks of one process have equal entries.
	cfg        Config
	epoch      uint64
	lost, void []int
	died       []int // The lost ranks that died in earlier epochs.
	secret     auth.Secret
	address    netip.Addr
	gossip     *gossip
	listener   *listener
	// viewChange is how the rank came into an epoch after the first.
	viewChange *viewChange

	// A member from Join has mesh and fds. One from Local has siblings.
	mesh      *mesh
	fds       *fdpass.Server
	fdServers []string // The name of every rank's descriptor server.
	siblings  []*Member

	entered     uint64        // The number of the next collective.
	completed   atomic.Uint64 // One more than the number of the last collective that completed.
	sharedFiles atomic.Pointer[sharedFiles]
	nodes       atomic.Pointer[[]int]
	spansHosts  bool // SpanHosts has been called, in this epoch or an earlier one.

	life      context.Context // It ends when Close or Leave begins.
	end       context.CancelFunc
	mu        sync.Mutex // It orders OnGone with the end of life.
	watchers  sync.WaitGroup
	leaveOnce sync.Once
	left      chan struct{} // It is closed when leaving is over, and leaveErr is set.
	leaveErr  error
}

func newMember(cfg Config, v membership.View, processes []string, g *gossip) *Member {
	m := &Member{rank: cfg.Rank, cfg: cfg, epoch: v.Epoch, lost: v.Lost, void: v.Void, hosts: hostNames(v.Hosts), processes: processes, gossip: g, address: loopback}
	m.life, m.end = context.WithCancel(context.Background())
	return m
}

var loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// Rank returns this member's rank.
func (m *Member) Rank() int { return m.rank }

// Size returns the number of ranks in the group.
func (m *Member) Size() int { return len(m.hosts) }

// Epoch counts the group's view changes.
func (m *Member) Epoch() uint64 { return m.epoch }

// Lost reports whether this epoch goes without a rank.
func (m *Member) Lost(rank int) bool { return slices.Contains(m.lost, rank) }

// Void reports whether a rank is lost, and cannot be going on with the other side of a
// partition either.
func (m *Member) Void(rank int) bool { return slices.Contains(m.void, rank) }

// LostRanks returns the lost ranks in ascending order.
func (m *Member) LostRanks() []int { return slices.Clone(m.lost) }

// Host returns the name of rank's host, for messages.
func (m *Member) Host(rank int) string { return m.hosts[rank] }

// Secret returns a secret that only the ranks of this group know. Two groups of
// one job have different secrets.
func (m *Member) Secret() auth.Secret { return m.secret }

// Address returns where this rank should listen for data connections.
func (m *Member) Address() netip.Addr { return m.address }

// Nodes returns the node of every rank. Nodes are numbered from 0 in the order of
// their lowest ranks. The ranks of a node need not be consecutive.
func (m *Member) Nodes() []int { return slices.Clone(*m.nodes.Load()) }

// SameProcess reports whether rank runs in this process.
func (m *Member) SameProcess(rank int) bool {
	return m.processes[rank] == m.processes[m.rank] && !m.Lost(rank)
}

// OnGone has f called once for each other rank that has gone or goes later. clean
// is true if that rank called Close, and false if its process died or its
// connection broke. The calls come one at a time from another goroutine. Close
// waits for a call in progress, so f must neither block nor call Close.
func (m *Member) OnGone(f func(rank int, clean bool)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.life.Err() != nil {
		return
	}
	m.watchers.Go(func() {
		for told := 0; m.life.Err() == nil; {
			gone, more := m.gossip.gone()
			for ; told < len(gone) && m.life.Err() == nil; told++ {
				f(gone[told].rank, gone[told].state == closed)
			}
			select {
			case <-more:
			case <-m.life.Done():
			}
		}
	})
}

// Leave ends the member as Close does, but without waiting, and the rank can still
// be found for the next epoch.
func (m *Member) Leave() {
	m.leaveOnce.Do(func() {
		m.mu.Lock()
		m.end()
		m.mu.Unlock()
		m.watchers.Wait()
		m.left = make(chan struct{})
		lastStatus := status{m.rank, closed, m.completed.Load()}
		leave := func() {
			defer close(m.left)
			if m.mesh != nil {
				m.mesh.close(lastStatus)
			} else {
				m.gossip.learn(lastStatus)
			}
			if m.fds != nil {
				m.leaveErr = m.fds.Close()
			}
		}
		if m.mesh == nil || m.listener == nil || !m.listener.spawn(leave) {
			leave()
		}
	})
}

// Close tells the other ranks that this one is leaving, and releases everything. It is not
// collective. It waits only until its neighbours in the mesh have read that it has closed,
// and for at most 2 s if one is frozen. It ends a collective call in progress. Later calls
// do nothing.
func (m *Member) Close() error {
	m.Leave()
	m.listener.close()
	<-m.left
	return m.leaveErr
}

// Dead returns the ranks that are known to have gone without closing, in ascending order.
// That includes earlier epochs, unless another process has taken the place since.
func (m *Member) Dead() []int {
	ranks := slices.Clone(m.died)
	gone, _ := m.gossip.gone()
	for _, s := range gone {
		if s.state != closed {
			ranks = append(ranks, s.rank)
		}
	}
	slices.Sort(ranks)
	return ranks
}

// inheritDead copies from the rank's previous member, if it had one, which of the lost
// ranks have died.
func (m *Member) inheritDead(past *Member) {
	if past != nil {
		m.died = slices.DeleteFunc(past.Dead(), func(rank int) bool { return !m.Lost(rank) })
	}
}

package cluster

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shunter-ep/shunter/internal/auth"
)

// ErrClosed is returned by a collective call on a member that has been closed.
var ErrClosed = errors.New("this rank has closed the group")

// Member is one rank's place in a group. Its collective calls must not overlap.
// Its other methods may be called from any goroutine at any time.
type Member struct {
	rank      int
	hosts     hostNames
	processes []string // Ranks of one process have equal entries.
	timeout   time.Duration
	secret    auth.Secret
	address   netip.Addr
	board     *board

	// A member from Join has mesh and counter. One from Local has siblings.
	mesh     *mesh
	counter  *counter
	siblings []*Member

	entered   uint64        // The number of the next round.
	completed atomic.Uint64 // One more than the last round that completed.
	offer     atomic.Pointer[offer]
	nodes     atomic.Pointer[[]int]

	life      context.Context // It ends when Close begins.
	end       context.CancelFunc
	mu        sync.Mutex // It orders OnGone with the end of life.
	watchers  sync.WaitGroup
	closeOnce sync.Once
}

func newMember(rank int, timeout time.Duration, hosts hostNames, processes []string, b *board) *Member {
	m := &Member{rank: rank, timeout: timeout, hosts: hosts, processes: processes, board: b, address: loopback}
	m.life, m.end = context.WithCancel(context.Background())
	return m
}

var loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// Local returns all the members of a group whose ranks are goroutines of this
// process. It opens no socket and starts no goroutine. Of cfg it uses Size,
// Timeout, RanksPerNode and NodeSizes. Each member must be closed.
func Local(ctx context.Context, cfg Config) ([]*Member, error) {
	if err := errors.Join(ctx.Err(), cfg.complete()); err != nil {
		return nil, fmt.Errorf("make a group: %w", err)
	}
	var (
		hosts     = slices.Repeat(hostNames{hostName()}, cfg.Size)
		processes = make([]string, cfg.Size)
		nodes     = assignNodes(cfg, make([]int, cfg.Size), make([]string, cfg.Size))
		secret    = auth.NewSecret()
		shared    = newBoard(cfg.Size, cfg.Size)
		members   = make([]*Member, cfg.Size)
	)
	for rank := range members {
		m := newMember(rank, cfg.Timeout, hosts, processes, shared)
		m.secret, m.siblings = secret, members
		m.nodes.Store(&nodes)
		members[rank] = m
	}
	return slices.Clone(members), nil
}

// Rank returns this member's rank.
func (m *Member) Rank() int { return m.rank }

// Size returns the number of ranks in the group.
func (m *Member) Size() int { return len(m.hosts) }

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
func (m *Member) SameProcess(rank int) bool { return m.processes[rank] == m.processes[m.rank] }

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
			gone, more := m.board.gone()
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

// Close tells the other ranks that this one is leaving, and releases everything.
// It is not collective: it waits only for its neighbours to take the news, and
// for at most 2 s if one is frozen. It ends a collective call in progress. Later
// calls do nothing.
func (m *Member) Close() error {
	var err error
	m.closeOnce.Do(func() {
		m.mu.Lock()
		m.end()
		m.mu.Unlock()
		m.watchers.Wait()
		farewell := status{m.rank, closed, m.completed.Load()}
		if m.mesh != nil {
			m.mesh.close(farewell)
		} else {
			m.board.learn(farewell)
		}
		if m.counter != nil {
			err = m.counter.close()
		}
	})
	return err
}

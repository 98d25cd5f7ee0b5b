package cluster

import (
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

// countDials makes m's later connections go through relays, and counts those that m has open.
func countDials(t *testing.T, m *Member) *atomic.Int64 {
	var open atomic.Int64
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	relay := func(from net.Conn, address string) {
		defer from.Close()
		to, err := net.Dial("tcp", address)
		if err != nil {
			return
		}
		defer to.Close()
		open.Add(1)
		defer open.Add(-1)
		running.Go(func() {
			_, _ = io.Copy(from, to)
			from.Close()
		})
		_, _ = io.Copy(to, from)
	}
	m.mesh.mu.Lock()
	defer m.mesh.mu.Unlock()
	for rank, address := range m.mesh.peers {
		l, err := net.Listen("tcp", "127.0.0.1:0")
		must(t, err)
		t.Cleanup(func() { l.Close() })
		m.mesh.peers[rank] = l.Addr().(*net.TCPAddr).AddrPort()
		running.Go(func() {
			for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
				running.Go(func() { relay(conn, address.String()) })
			}
		})
	}
	t.Cleanup(func() { must(t, m.Close()) })
	return &open
}

func countLinks(m *Member) int {
	m.mesh.mu.Lock()
	defer m.mesh.mu.Unlock()
	return len(m.mesh.links)
}

// wantUsualLinks checks that the group comes back to its tree and ring, with every rank present.
func wantUsualLinks(t *testing.T, group []*Member) {
	t.Helper()
	eventually(t, group, "its usual number of links", func(m *Member) bool {
		children := min(max(m.Size()-1-fanOut*m.Rank(), 0), fanOut)
		return countLinks(m) == 2+min(m.Rank(), 1)+children
	})
	eventually(t, group, "all ranks present", func(m *Member) bool {
		return !slices.ContainsFunc(group, func(other *Member) bool { return m.Peer(other.Rank()).Presence != Present })
	})
	must(t, together(group, barrier)...)
}

// longOutage freezes more ranks in a row than rank 0 has links for, and waits until the others
// find them all silent.
func longOutage(t *testing.T) (group, running []*Member, dials *atomic.Int64, thaw func()) {
	const size = maxExtraLinks + 12
	group = mustJoin(t, configs(t, Config{Size: size, HeartbeatInterval: 300 * time.Millisecond}))
	dials = countDials(t, group[0])
	frozen := column(group[1:size-2], (*Member).Rank)
	running, thaw = freeze(group, frozen...)
	thaw = sync.OnceFunc(thaw)
	t.Cleanup(thaw)
	eventually(t, running, "the frozen ranks silent", func(m *Member) bool {
		return !slices.ContainsFunc(frozen, func(rank int) bool { return m.Peer(rank).Presence != Silent })
	})
	return group, running, dials, thaw
}

func TestLinksAreBoundedDuringAnOutageAndDroppedAfterIt(t *testing.T) {
	group, _, dials, thaw := longOutage(t)
	// A relay sees the end of a connection a little after the next has begun.
	eventually(t, group[:1], "a bounded number of extra links", func(*Member) bool { return dials.Load() <= maxExtraLinks })
	thaw()
	wantUsualLinks(t, group)
	eventually(t, group[:1], "all its dials ended", func(*Member) bool { return dials.Load() == 0 })
}

func TestADeathAmongManyFrozenRanksIsFound(t *testing.T) {
	group, running, _, _ := longOutage(t)
	// All of this rank's neighbours are frozen, and it is among the first to give up its dial.
	const rank = 5
	must(t, group[rank].mesh.server.Listener.Close())
	eventually(t, running, "the death", func(m *Member) bool { return slices.Equal(m.Dead(), []int{rank}) })
}

func TestLinksPastRanksThatNeverAnswerAPollAreDropped(t *testing.T) {
	group := mustJoin(t, configs(t, Config{Size: 4, HeartbeatInterval: 400 * time.Millisecond}))
	dials := countDials(t, group[0])
	group[0].Answer(1, []byte("alone"))
	eventually(t, group[:1], "an extra link", func(*Member) bool { return dials.Load() > 0 })
	wantUsualLinks(t, group)
}

func TestDroppingAndRedialingIsNoDeath(t *testing.T) {
	group := mustJoin(t, configs(t, Config{Size: 4, HeartbeatInterval: 20 * time.Millisecond}))
	must(t, together(group, func(m *Member) error {
		random := rand.New(rand.NewPCG(uint64(m.Rank()), 0))
		for i := range 40 {
			// Opposite ranks dial each other, and drop before, during or after the handshake.
			linked := make(chan struct{}, 1)
			a := m.mesh.startAttempt(m.mesh.after(2), extraLink, linked)
			if i%2 == 0 {
				<-linked
			}
			time.Sleep(time.Duration(random.IntN(1000)) * time.Microsecond)
			a.drop()
		}
		return nil
	})...)
	wantUsualLinks(t, group)
	for _, m := range group {
		if dead := m.Dead(); len(dead) > 0 {
			t.Errorf("rank %d takes %v for dead", m.Rank(), dead)
		}
	}
}

package transporttest

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"sync"
	"time"

	"github.com/shunter-ep/shunter/internal/control/auth"
	"github.com/shunter-ep/shunter/internal/network/transport"
)

// Jobs returns the jobs of n ranks that meet in memory and listen on loopback.
// They see no environment variable.
func Jobs(n int) []transport.Job {
	shared := &allGather{size: n}
	secret := auth.ParseSecret("the job under test")
	jobs := make([]transport.Job, n)
	for rank := range jobs {
		jobs[rank] = transport.Job{
			Rank: rank, Group: member{shared, rank}, Secret: secret,
			Listen: netip.MustParseAddr("127.0.0.1"), Getenv: func(string) string { return "" },
			Timeout: time.Minute, Log: slog.New(slog.DiscardHandler),
		}
	}
	return jobs
}

// Each runs f for n ranks at once and returns their errors.
func Each(n int, f func(rank int) error) []error {
	errs := make([]error, n)
	var ranks sync.WaitGroup
	for rank := range n {
		ranks.Go(func() { errs[rank] = f(rank) })
	}
	ranks.Wait()
	return errs
}

// allGather is an all-gather among goroutines.
type allGather struct {
	size    int
	mu      sync.Mutex
	current *gathering
}

type gathering struct {
	data    [][]byte
	missing int
	done    chan struct{}
}

type member struct {
	*allGather
	rank int
}

func (m member) AllGather(ctx context.Context, data []byte) ([][]byte, error) {
	m.mu.Lock()
	if m.current == nil {
		m.current = &gathering{make([][]byte, m.size), m.size, make(chan struct{})}
	}
	g := m.current
	g.data[m.rank] = data
	if g.missing--; g.missing == 0 {
		m.current = nil
		close(g.done)
	}
	m.mu.Unlock()
	select {
	case <-g.done:
		return g.data, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (m member) Agree(ctx context.Context, local error) error {
	var text []byte
	if local != nil {
		text = []byte(local.Error())
	}
	all, err := m.AllGather(ctx, text)
	for rank, text := range all {
		if len(text) > 0 {
			return fmt.Errorf("rank %d: %s", rank, text)
		}
	}
	return err
}

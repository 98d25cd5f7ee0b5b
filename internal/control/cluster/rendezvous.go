package cluster

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/shunter-ep/shunter/internal/control/auth"
	"github.com/shunter-ep/shunter/internal/control/launchenv"
	"github.com/shunter-ep/shunter/internal/sys/clock"
	"github.com/shunter-ep/shunter/internal/sys/limits"
	"github.com/shunter-ep/shunter/internal/sys/nofork"
)

const (
	rendezvousPurpose = "rendezvous"
	// verdictGrace is how long past its deadline a rank waits for rank 0 to say
	// who is missing.
	verdictGrace = time.Second
)

// A meeting carries the steps of Join, before the ranks have links of their own.
type meeting interface {
	// gather returns every rank's message for the next step.
	gather(ctx context.Context, mine []byte) ([][]byte, error)
	// contact returns the address at which this rank reached rank 0, if it did.
	contact() netip.Addr
	close()
}

// meet opens the meeting that cfg asks for.
func meet(ctx context.Context, cfg Config) (meeting, error) {
	if cfg.AllGather != nil {
		return borrowed{cfg}, nil
	}
	if cfg.Addr == "" {
		return nil, errors.New("there is no rendezvous address: set SHUNTER_ADDR to a host:port of rank 0, or use torchrun, mpirun or srun")
	}
	host, port, err := launchenv.SplitAddr(cfg.Addr)
	if err != nil {
		return nil, err
	}
	if strings.EqualFold(host, "localhost") {
		host = loopback.String()
	}
	if cfg.Secret == "" {
		// Only the address that was checked is used from here on.
		if host, err = resolveLoopback(ctx, host); err != nil {
			return nil, err
		}
	}
	if cfg.Rank > 0 {
		return dialRendezvous(ctx, cfg, net.JoinHostPort(host, port))
	}
	if _, err := netip.ParseAddr(host); err != nil {
		// A host often knows its own name by another address than others do.
		host = ""
	}
	return openHub(ctx, cfg, net.JoinHostPort(host, port))
}

// resolveLoopback returns an address of host if all of them are on loopback.
func resolveLoopback(ctx context.Context, host string) (string, error) {
	const advice = "set SHUNTER_SECRET to the same long random text on every rank"
	addrs, err := nofork.LookUp(ctx, host)
	if limits.Exhausted(err) {
		return "", err
	} else if err != nil {
		return "", fmt.Errorf("the rendezvous host is not known to be on loopback, so a secret is required; %s: %w", advice, err)
	}
	if slices.ContainsFunc(addrs, func(a netip.Addr) bool { return !a.IsLoopback() }) {
		return "", fmt.Errorf("the rendezvous host %s is not on loopback, so a secret is required: %s", host, advice)
	}
	return slices.MinFunc(addrs, netip.Addr.Compare).Unmap().String(), nil
}

// borrowed is a meeting through the caller's all-gather.
type borrowed struct{ cfg Config }

func (b borrowed) gather(ctx context.Context, mine []byte) ([][]byte, error) {
	ctx, cancel := clock.WithTimeout(ctx, b.cfg.Timeout)
	defer cancel()
	all, err := b.cfg.AllGather(ctx, mine)
	switch {
	case err != nil:
		return nil, fmt.Errorf("the caller's all-gather failed: %w", err)
	case len(all) != b.cfg.Size:
		return nil, fmt.Errorf("the caller's all-gather returned %d messages for a group of %d", len(all), b.cfg.Size)
	}
	// Only a lost rank has no message, and a new group has none of those.
	if rank := slices.IndexFunc(all, func(message []byte) bool { return message == nil }); rank >= 0 {
		return nil, fmt.Errorf("rank %d sent a malformed message, without any bytes", rank)
	}
	return all, nil
}

func (borrowed) contact() netip.Addr { return netip.Addr{} }

func (borrowed) close() {}

// A guest is the meeting of a rank other than 0 at the rendezvous address.
type guest struct {
	cfg      Config
	conn     net.Conn
	in       *bufio.Reader
	deadline clock.Time // That of the first step, which includes the dialling.
}

// dialRendezvous tries address until rank 0 answers there.
func dialRendezvous(ctx context.Context, cfg Config, address string) (*guest, error) {
	deadline := clock.Now().Add(cfg.Timeout)
	ctx, cancel := clock.WithDeadline(ctx, deadline)
	defer cancel()
	var last error
	// Another job may be about to give up the port, and descriptors may come free.
	hopeful := clock.Now()
	for pause := retryPause / 4; ; pause = min(2*pause, 10*retryPause) {
		conn, err := dialRankZero(ctx, cfg, address)
		if err == nil {
			return &guest{cfg, conn, bufio.NewReader(conn), deadline}, nil
		}
		if last == nil || ctx.Err() == nil {
			last = err
		}
		if !errors.Is(last, errNotOurs) && !limits.Exhausted(last) {
			hopeful = clock.Now()
		}
		switch {
		case errors.Is(err, auth.ErrSecret):
			return nil, fmt.Errorf("rank 0 at %s turned this rank away: %w", cfg.Addr, err)
		case !limits.Remote(err) && clock.Since(hopeful) < refusalGrace && sleep(ctx, pause):
		case errors.Is(last, errNotOurs):
			return nil, fmt.Errorf("this rank may not join the rank 0 at %s: %w; give each job its own port with SHUNTER_ADDR, or one job's ranks the same secret", cfg.Addr, last)
		case limits.Exhausted(last):
			return nil, fmt.Errorf("rank %d cannot connect to rank 0 at %s: %w", cfg.Rank, cfg.Addr, last)
		default:
			return nil, fmt.Errorf("rank 0 never answered at %s (%w); check that it runs there and that the port is open: %w",
				cfg.Addr, last, context.Cause(ctx))
		}
	}
}

// dialRankZero makes one attempt to connect and say hello.
func dialRankZero(ctx context.Context, cfg Config, address string) (net.Conn, error) {
	ctx, cancel := clock.WithTimeout(ctx, greetingTimeout)
	defer cancel()
	hello := func(conn net.Conn) error {
		return writeFrame(conn, frame{frameHello, cfg.Rank, uint64(cfg.Size), []byte(hostName())})
	}
	if cfg.Secret == "" {
		return dialPrivately(ctx, cfg, address, hello)
	}
	return dial(ctx, "tcp", address, func(conn net.Conn) error {
		if err := auth.Dial(conn, auth.ParseSecret(cfg.Secret), rendezvousPurpose); err != nil {
			return err
		}
		return hello(conn)
	})
}

func (g *guest) gather(ctx context.Context, mine []byte) ([][]byte, error) {
	wait := g.cfg.Timeout
	if g.deadline != 0 {
		wait, g.deadline = clock.Until(g.deadline), 0
	}
	defer clock.SetDeadline(g.conn.SetDeadline, wait+verdictGrace)()
	if deadline, ok := ctx.Deadline(); ok {
		// Leave rank 0 the time to say who is missing.
		left := time.Until(deadline)
		wait = min(wait, left-min(left/10, verdictGrace))
	}
	var all [][]byte
	var refusal error
	err := during(ctx, g.conn, func() error {
		// If rank 0 has hung up, its reason is still there to read.
		_ = writeFrame(g.conn, frame{frameStep, g.cfg.Rank, uint64(max(wait.Milliseconds(), 0)), mine})
		for rank := range g.cfg.Size {
			f, err := readFrame(g.in, g.cfg.Size)
			switch {
			case err != nil:
				return err
			case f.kind == frameRefusal:
				refusal = errors.New(string(f.body))
				return nil
			case f.kind != frameStep || f.rank != rank:
				return f.unexpected()
			}
			all = append(all, f.body)
		}
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("waiting for rank 0 at %s: %w", g.cfg.Addr, err)
	}
	return all, refusal
}

func (g *guest) contact() netip.Addr {
	if remote, ok := g.conn.RemoteAddr().(*net.TCPAddr); ok {
		return remote.AddrPort().Addr().Unmap()
	}
	return loopback
}

func (g *guest) close() { g.conn.Close() }

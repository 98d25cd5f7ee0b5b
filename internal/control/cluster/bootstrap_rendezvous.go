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
	"github.com/shunter-ep/shunter/internal/control/frame"
	"github.com/shunter-ep/shunter/internal/control/launchenv"
	"github.com/shunter-ep/shunter/internal/control/socket"
	"github.com/shunter-ep/shunter/internal/sys/clock"
	"github.com/shunter-ep/shunter/internal/sys/limits"
	"github.com/shunter-ep/shunter/internal/sys/nofork"
)

const (
	rendezvousPurpose = "rendezvous"
	// replyGrace is how long past its deadline a rank waits for rank 0 to say
	// who is missing.
	replyGrace = time.Second
)

// A rendezvous carries the phases of Join, before the ranks have links of their own.
type rendezvous interface {
	// gather returns every rank's message for the next phase.
	gather(ctx context.Context, mine []byte) ([][]byte, error)
	// contact returns the address at which this rank reached rank 0, if it did.
	contact() netip.Addr
	close()
}

// openRendezvous opens the kind of rendezvous that cfg asks for.
func openRendezvous(ctx context.Context, cfg Config) (rendezvous, error) {
	if cfg.AllGather != nil {
		return allGatherRendezvous{cfg}, nil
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
	return listenRendezvous(ctx, cfg, net.JoinHostPort(host, port))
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

// allGatherRendezvous is a rendezvous through the caller's all-gather.
type allGatherRendezvous struct{ cfg Config }

func (r allGatherRendezvous) gather(ctx context.Context, mine []byte) ([][]byte, error) {
	ctx, cancel := clock.WithTimeout(ctx, r.cfg.Timeout)
	defer cancel()
	all, err := r.cfg.AllGather(ctx, mine)
	switch {
	case err != nil:
		return nil, fmt.Errorf("the caller's all-gather failed: %w", err)
	case len(all) != r.cfg.Size:
		return nil, fmt.Errorf("the caller's all-gather returned %d messages for a group of %d", len(all), r.cfg.Size)
	}
	// Only a lost rank has no message, and a new group has none of those.
	if rank := slices.IndexFunc(all, func(message []byte) bool { return message == nil }); rank >= 0 {
		return nil, fmt.Errorf("rank %d sent a malformed message, without any bytes", rank)
	}
	return all, nil
}

func (allGatherRendezvous) contact() netip.Addr { return netip.Addr{} }

func (allGatherRendezvous) close() {}

// A rendezvousClient is the side of a rank other than 0 at the rendezvous address.
type rendezvousClient struct {
	cfg      Config
	conn     net.Conn
	in       *bufio.Reader
	deadline clock.Time // That of the first phase, which includes the dialling.
}

// dialRendezvous tries address until rank 0 answers there.
func dialRendezvous(ctx context.Context, cfg Config, address string) (*rendezvousClient, error) {
	deadline := clock.Now().Add(cfg.Timeout)
	ctx, cancel := clock.WithDeadline(ctx, deadline)
	defer cancel()
	var last error
	// Another job may be about to give up the port, and descriptors may come free.
	lastTransient := clock.Now()
	for pause := socket.RetryPause / 4; ; pause = min(2*pause, 10*socket.RetryPause) {
		conn, err := dialRankZero(ctx, cfg, address)
		if err == nil {
			return &rendezvousClient{cfg, conn, bufio.NewReader(conn), deadline}, nil
		}
		if last == nil || ctx.Err() == nil {
			last = err
		}
		if !errors.Is(last, errNotOurs) && !limits.Exhausted(last) {
			lastTransient = clock.Now()
		}
		switch {
		case errors.Is(err, auth.ErrSecret):
			return nil, fmt.Errorf("rank 0 at %s turned this rank away: %w", cfg.Addr, err)
		case !limits.Remote(err) && clock.Since(lastTransient) < refusalGrace && socket.Sleep(ctx, pause):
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
	ctx, cancel := clock.WithTimeout(ctx, socket.HandshakeTimeout)
	defer cancel()
	hello := func(conn net.Conn) error {
		return frame.Write(conn, frame.Frame{Kind: frame.Hello, Rank: cfg.Rank, Number: uint64(cfg.Size), Body: []byte(hostName())})
	}
	if cfg.Secret == "" {
		return dialPrivately(ctx, cfg, address, hello)
	}
	return socket.Dial(ctx, "tcp", address, func(conn net.Conn) error {
		if err := auth.Dial(conn, auth.ParseSecret(cfg.Secret), rendezvousPurpose); err != nil {
			return err
		}
		return hello(conn)
	})
}

func (c *rendezvousClient) gather(ctx context.Context, mine []byte) ([][]byte, error) {
	wait := c.cfg.Timeout
	if c.deadline != 0 {
		wait, c.deadline = clock.Until(c.deadline), 0
	}
	defer clock.SetDeadline(c.conn.SetDeadline, wait+replyGrace)()
	if deadline, ok := ctx.Deadline(); ok {
		// Leave rank 0 the time to say who is missing.
		left := time.Until(deadline)
		wait = min(wait, left-min(left/10, replyGrace))
	}
	var all [][]byte
	var refusal error
	err := socket.During(ctx, c.conn, func() error {
		// If rank 0 has hung up, its reason is still there to read.
		_ = frame.Write(c.conn, frame.Frame{Kind: frame.Phase, Rank: c.cfg.Rank, Number: uint64(max(wait.Milliseconds(), 0)), Body: mine})
		for rank := range c.cfg.Size {
			f, err := frame.Read(c.in, c.cfg.Size)
			switch {
			case err != nil:
				return err
			case f.Kind == frame.Refusal:
				refusal = errors.New(string(f.Body))
				return nil
			case f.Kind != frame.Phase || f.Rank != rank:
				return f.Unexpected()
			}
			all = append(all, f.Body)
		}
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("waiting for rank 0 at %s: %w", c.cfg.Addr, err)
	}
	return all, refusal
}

func (c *rendezvousClient) contact() netip.Addr {
	if remote, ok := c.conn.RemoteAddr().(*net.TCPAddr); ok {
		return remote.AddrPort().Addr().Unmap()
	}
	return loopback
}

func (c *rendezvousClient) close() { c.conn.Close() }

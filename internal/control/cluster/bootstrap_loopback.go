package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net"
	"slices"
	"strings"
	"syscall"

	"github.com/shunter-ep/shunter/internal/control/auth"
	"github.com/shunter-ep/shunter/internal/control/frame"
	"github.com/shunter-ep/shunter/internal/control/launchenv"
	"github.com/shunter-ep/shunter/internal/control/socket"
)

// Without a secret, the rendezvous is on loopback, which every user of the host can
// reach. TCP does not say who is at the other end, so the port only gives out the name
// of a Unix socket. There each side checks the other's user and job before it says
// anything else. Every later connection proves a secret that was agreed on there.

// errNotOurs marks a peer that belongs to another user or another job.
var errNotOurs = errors.New("without SHUNTER_SECRET, only the processes of one user and one job can meet")

// listenPrivately opens the Unix socket of a rendezvous without a secret, and returns
// the handler of its TCP port.
func (s *rendezvousServer) listenPrivately() (func(context.Context, net.Conn), error) {
	listener, err := socket.ListenUnix()
	if err != nil {
		return nil, err
	}
	s.private = socket.Serve(listener, func(ctx context.Context, conn net.Conn) {
		switch err := checkPeer(conn, s.cfg); {
		case err == nil:
			s.readEvents(ctx, conn)
		case errors.Is(err, errNotOurs):
			s.lastRejection.Store(&err)
		}
	})
	return func(_ context.Context, conn net.Conn) {
		if s.checkSecret(conn) {
			_ = frame.Write(conn, frame.Frame{Kind: frame.Hello, Body: []byte(listener.Addr().String())})
		}
	}, nil
}

// dialPrivately connects to the Unix socket that rank 0 names at a TCP address.
func dialPrivately(ctx context.Context, cfg Config, address string, handshake func(net.Conn) error) (net.Conn, error) {
	var named frame.Frame
	conn, err := socket.Dial(ctx, "tcp", address, func(conn net.Conn) (err error) {
		if err = auth.Dial(conn, auth.Secret{}, rendezvousPurpose); err == nil {
			named, err = frame.Read(conn, 1)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	conn.Close()
	if !strings.HasPrefix(string(named.Body), socket.UnixPrefix) {
		return nil, auth.ErrProtocol
	}
	conn, err = socket.Dial(ctx, "unix", string(named.Body), func(conn net.Conn) error {
		if err := checkPeer(conn, cfg); err != nil {
			return err
		}
		return handshake(conn)
	})
	switch {
	case errors.Is(err, fs.ErrPermission):
		err = fmt.Errorf("%w; %w", socket.ErrOtherUser, errNotOurs)
	case errors.Is(err, syscall.ECONNREFUSED), errors.Is(err, fs.ErrNotExist):
		err = fmt.Errorf("the port is forwarded to a process whose user cannot be checked; %w", errNotOurs)
	}
	return conn, err
}

// checkPeer returns errNotOurs, with the reason, unless the process at the other end of a
// Unix connection has this one's user and job. Both ends call it.
func checkPeer(conn net.Conn, cfg Config) error {
	if err := socket.CheckUser(conn.(*net.UnixConn)); errors.Is(err, socket.ErrOtherUser) {
		return fmt.Errorf("%w; %w", err, errNotOurs)
	} else if err != nil {
		return err
	}
	ours := launchenv.Job(cfg.Getenv, cfg.Size)
	// Whoever holds one job's port could otherwise send its ranks on to another job.
	_, ours["the rendezvous port"], _ = net.SplitHostPort(cfg.Addr)
	message, _ := json.Marshal(ours) // A map of strings always encodes.
	if err := frame.Write(conn, frame.Frame{Kind: frame.Hello, Body: message}); err != nil {
		return err
	}
	f, err := frame.Read(conn, 1)
	if err != nil {
		return err
	}
	var theirs map[string]string
	if err := json.Unmarshal(f.Body, &theirs); err != nil {
		return auth.ErrProtocol
	}
	for _, name := range slices.AppendSeq(slices.Sorted(maps.Keys(ours)), maps.Keys(theirs)) {
		if theirs[name] != ours[name] {
			return fmt.Errorf("the peer belongs to another job: %s is %q there and %q here; %w", name, theirs[name], ours[name], errNotOurs)
		}
	}
	return nil
}

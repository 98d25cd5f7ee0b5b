package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/shunter-ep/shunter/internal/control/auth"
	"github.com/shunter-ep/shunter/internal/sys/clock"
	"github.com/shunter-ep/shunter/internal/sys/limits"
	"github.com/shunter-ep/shunter/internal/sys/nofork"
)

const (
	// portGrace is how long rank 0 waits for its port to come free.
	portGrace = time.Second
	// refusalGrace is how long rank 0 stays, after a fault, to tell late ranks.
	refusalGrace = 2 * time.Second
)

// A hub is rank 0's side of the rendezvous.
type hub struct {
	cfg    Config
	secret auth.Secret
	// server has the TCP port. Without a secret, the ranks go on from there to private.
	server, private *server
	events          chan event
	wrongSecrets    atomic.Int64
	// stranger is the reason why a process of another user or job was last turned away.
	stranger atomic.Pointer[error]

	// The rest belongs to the goroutine that calls gather.
	seats    []*visitor // By rank; nil for rank 0 and for ranks that have not come.
	hosts    hostNames
	complete bool // Every rank has come, and the listener is closed.
}

// A visitor is a connection that has proved the secret, or its user and job.
type visitor struct {
	conn  net.Conn
	hello frame
}

// An event is a visitor's message for a step, or the end of its connection.
type event struct {
	from *visitor
	step frame
	err  error
}

func openHub(ctx context.Context, cfg Config, address string) (*hub, error) {
	listener, err := nofork.Listen("tcp", address)
	for start := clock.Now(); errors.Is(err, syscall.EADDRINUSE) && clock.Since(start) < min(portGrace, cfg.Timeout) && sleep(ctx, retryPause); {
		listener, err = nofork.Listen("tcp", address)
	}
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil, fmt.Errorf("a second rank 0 or another program listens at %s; choose a free port with SHUNTER_ADDR: %w", cfg.Addr, err)
	}
	if err != nil {
		return nil, fmt.Errorf("rank 0 cannot listen at %s: %w", cfg.Addr, limits.Advise(err, "SHUNTER_ADDR must be an address of its host"))
	}
	h := &hub{
		cfg: cfg, secret: auth.ParseSecret(cfg.Secret), events: make(chan event),
		seats: make([]*visitor, cfg.Size), hosts: make(hostNames, cfg.Size),
	}
	h.hosts[0] = hostName()
	greet := h.greet
	if cfg.Secret == "" {
		if greet, err = h.listenPrivately(); err != nil {
			listener.Close()
			return nil, fmt.Errorf("rank 0 cannot listen for the ranks of its host: %w", err)
		}
	}
	h.server = serve(listener, greet)
	return h, nil
}

func (h *hub) greet(ctx context.Context, conn net.Conn) {
	if h.checkSecret(conn) {
		h.attend(ctx, conn)
	}
}

func (h *hub) checkSecret(conn net.Conn) bool {
	err := auth.Accept(conn, h.secret, rendezvousPurpose)
	if errors.Is(err, auth.ErrSecret) {
		h.wrongSecrets.Add(1)
	}
	return err == nil
}

// attend turns one connection into events. One that ends or goes wrong before its
// first step never counts as a rank.
func (h *hub) attend(ctx context.Context, conn net.Conn) {
	hello, err := readFrame(conn, maxSize)
	if err != nil || hello.kind != frameHello || uint64(hello.rank) >= hello.number {
		return
	}
	for v := (&visitor{conn, hello}); err == nil; {
		var step frame
		if step, err = readFrame(conn, maxSize); err == nil && step.kind != frameStep {
			err = step.unexpected()
		}
		greeted(ctx)
		select {
		case h.events <- event{v, step, err}:
		case <-ctx.Done():
			return
		}
	}
}

func (h *hub) gather(ctx context.Context, mine []byte) ([][]byte, error) {
	all, err := h.collect(ctx, mine)
	if err != nil {
		h.broadcast(refusal(err), verdictGrace)
		return nil, err
	}
	// The port is given up before any rank can return from Join, so one that goes
	// on to make another group cannot reach this one by mistake.
	h.server.listener.Close()
	cmp.Or(h.private, h.server).listener.Close()
	h.complete = true
	var reply []byte
	for rank, message := range all {
		reply = frame{kind: frameStep, rank: rank, body: message}.appendTo(reply)
	}
	h.broadcast(reply, min(h.cfg.Timeout, greetingTimeout))
	return all, nil
}

// collect waits for every rank's message, until the earliest of their deadlines.
func (h *hub) collect(ctx context.Context, mine []byte) ([][]byte, error) {
	start := clock.Now()
	deadline := start.Add(h.cfg.Timeout)
	got := map[int][]byte{0: mine}
	timer := clock.NewTimer(h.cfg.Timeout)
	defer timer.Stop()
	for len(got) < h.cfg.Size {
		var e event
		select {
		case e = <-h.events:
		case err := <-h.server.shortage:
			return nil, h.overrun(ctx, err)
		case err := <-cmp.Or(h.private, h.server).shortage:
			return nil, h.overrun(ctx, err)
		case <-ctx.Done():
			return nil, h.absent(got, start, context.Cause(ctx))
		case <-timer.C:
			return nil, h.absent(got, start, context.DeadlineExceeded)
		}
		rank := e.from.hello.rank
		seated := rank < h.cfg.Size && h.seats[rank] == e.from
		switch {
		case !seated && (e.err != nil || h.complete):
			e.from.conn.Close()
			continue
		case e.err != nil && h.complete:
			return nil, fmt.Errorf("%s left during set-up; look at the output there: %w", h.hosts.one(rank), e.err)
		case e.err != nil:
			// Its place is free again, for the same rank started anew.
			h.seats[rank] = nil
			delete(got, rank)
			continue
		case !seated:
			if err := h.seat(e.from); err != nil {
				h.turnAway(ctx, err, e.from)
				return nil, err
			}
		}
		got[rank] = e.step.body
		if e.step.number < uint64(max(clock.Until(deadline).Milliseconds(), 0)) {
			deadline = clock.Now().Add(time.Duration(e.step.number) * time.Millisecond)
			timer.Reset(clock.Until(deadline))
		}
	}
	all := make([][]byte, h.cfg.Size)
	for rank, message := range got {
		all[rank] = message
	}
	return all, nil
}

func (h *hub) seat(v *visitor) error {
	rank, host := v.hello.rank, fmt.Sprintf("%.255s", v.hello.body)
	if v.hello.number != uint64(h.cfg.Size) {
		return fmt.Errorf("the group's size is %d for %s but %d for rank %d on %s: start every rank with the same size",
			h.cfg.Size, h.hosts.one(0), v.hello.number, rank, host)
	}
	if rank == 0 || h.seats[rank] != nil {
		return fmt.Errorf("rank %d came twice, from %s and from %s: give each process its own rank, and each job its own port",
			rank, h.hosts[rank], host)
	}
	h.seats[rank], h.hosts[rank] = v, host
	return nil
}

// overrun ends a rendezvous for which rank 0 has too few descriptors.
func (h *hub) overrun(ctx context.Context, shortage error) error {
	err := fmt.Errorf("%s needs a connection from each of the %d ranks: %w", h.hosts.one(0), h.cfg.Size, shortage)
	h.turnAway(ctx, err)
	return err
}

// turnAway gives the reason to the visitors at fault, and to the ranks that come
// soon after, which would otherwise wait for rank 0 until their deadline.
func (h *hub) turnAway(ctx context.Context, reason error, culprits ...*visitor) {
	ctx, cancel := clock.WithTimeout(ctx, min(refusalGrace, h.cfg.Timeout))
	defer cancel()
	message := refusal(reason)
	h.broadcast(message, verdictGrace)
	clear(h.seats)
	for _, v := range culprits {
		v.send(message, verdictGrace)
	}
	for {
		select {
		case e := <-h.events:
			if e.err == nil {
				e.from.send(message, verdictGrace)
			}
		case <-ctx.Done():
			return
		}
	}
}

func (h *hub) absent(got map[int][]byte, start clock.Time, cause error) error {
	var missing []int
	for rank := range h.cfg.Size {
		if _, ok := got[rank]; !ok {
			missing = append(missing, rank)
		}
	}
	advice := "check that every rank was started and can reach that address, or raise SHUNTER_TIMEOUT"
	if h.complete {
		advice = "look at the output there"
	} else if n := h.wrongSecrets.Load(); n > 0 {
		advice = fmt.Sprintf("connections with a different secret: %d; give every rank the same SHUNTER_SECRET", n)
	} else if reason := h.stranger.Load(); reason != nil {
		advice = fmt.Sprintf("a process was turned away, as %v; %s", *reason, advice)
	}
	return fmt.Errorf("%s did not arrive at %s within %v; %s: %w",
		h.hosts.many(missing), h.cfg.Addr, clock.Since(start).Round(10*time.Millisecond), advice, cause)
}

func refusal(reason error) []byte {
	return frame{kind: frameRefusal, body: []byte(errorText(reason))}.appendTo(nil)
}

func (h *hub) broadcast(encoded []byte, timeout time.Duration) {
	var sending sync.WaitGroup
	for _, v := range h.seats {
		if v != nil {
			sending.Go(func() { v.send(encoded, timeout) })
		}
	}
	sending.Wait()
}

// send closes the connection if it fails, which the next step then reports.
func (v *visitor) send(encoded []byte, timeout time.Duration) {
	defer clock.SetDeadline(v.conn.SetWriteDeadline, timeout)()
	if _, err := v.conn.Write(encoded); err != nil {
		v.conn.Close()
	}
}

func (*hub) contact() netip.Addr { return netip.Addr{} }

func (h *hub) close() {
	if h.server.close(); h.private != nil {
		h.private.close()
		_ = removeSocketName(h.private.listener.Addr().String())
	}
}

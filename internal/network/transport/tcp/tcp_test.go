package tcp

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/control/auth"
	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
	"github.com/shunter-ep/shunter/internal/network/transport/transporttest"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

func open(ctx context.Context, job transport.Job, peers []int, regions []transport.Region) (transport.Endpoint, error) {
	return link.Connect(ctx, job, New(job), peers, regions)
}

func TestContract(t *testing.T) { transporttest.Contract(t, open) }

func Benchmark(b *testing.B) { transporttest.Benchmarks(b, open) }

// hooked shows each device to a function once it listens, before any rank dials.
type hooked struct {
	link.Driver
	opened func(*device)
}

func (h hooked) Open(y *link.Layout) (link.Device, error) {
	d, err := h.Driver.Open(y)
	if err == nil {
		h.opened(d.(*device))
	}
	return d, err
}

func openHooked(opened func(*device)) transporttest.Opener {
	return func(ctx context.Context, job transport.Job, peers []int, regions []transport.Region) (transport.Endpoint, error) {
		return link.Connect(ctx, job, hooked{New(job), opened}, peers, regions)
	}
}

// Twenty nodes of eight ranks link each rank to its like on the other nodes.
func TestTwentyNodesOfEight(t *testing.T) {
	testenv.From(t, testenv.Full)
	const n, perNode, window = 160, 8, 16 << 10
	peersOf := func(rank int) (peers []int) {
		for peer := rank % perNode; peer < n; peer += perNode {
			if peer != rank {
				peers = append(peers, peer)
			}
		}
		return peers
	}
	ranks := transporttest.ConnectSome(t, open, transporttest.Jobs(n), func(rank int) ([]int, []int) { return peersOf(rank), []int{window, n / perNode * window} })
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	transporttest.Must(t, transporttest.Each(n, func(rank int) error {
		r := ranks[rank]
		copy(r.Memory[0], bytes.Repeat([]byte{byte(rank)}, window))
		_, err := transport.Measure(ctx, r, transport.Load{
			Peers: peersOf(rank), BytesPerPeer: 2 * window, WindowBytes: window,
			Dst: transport.Place{Region: 1, Offset: int64(rank / perNode * window)},
		})
		for _, peer := range peersOf(rank) {
			if err == nil && bytes.Count(r.Memory[1][peer/perNode*window:][:window], []byte{byte(peer)}) != window {
				err = fmt.Errorf("wrong bytes from rank %d", peer)
			}
		}
		return err
	}))
}

func TestStrayConnectionsAreDropped(t *testing.T) {
	jobs := transporttest.Jobs(2)
	var strays []net.Conn
	var addr netip.AddrPort
	ranks := transporttest.Connect(t, openHooked(func(d *device) {
		if d.layout.Job.Rank != 1 {
			return
		}
		addr = d.connector.peerInfo.Addr
		purpose := d.connector.peerInfo.purpose()
		for _, behave := range []func(net.Conn){
			func(net.Conn) {},
			func(c net.Conn) { _, _ = io.WriteString(c, strings.Repeat("GET / HTTP/1.1\r\n", 20)) },
			func(c net.Conn) { _, _ = c.Write(encodeFrame(0, 0, 1, "wagon")) },
			func(c net.Conn) {
				_ = auth.Dial(c, auth.ParseSecret("another job"), purpose)
				_, _ = c.Write(make([]byte, 8))
			},
			func(c net.Conn) {
				_ = auth.Dial(c, jobs[0].Secret, "data of another group")
				_, _ = c.Write(make([]byte, 8))
			},
			func(c net.Conn) { _ = auth.Dial(c, jobs[0].Secret, purpose); _, _ = io.WriteString(c, "no hello") },
		} {
			conn, err := net.Dial("tcp", addr.String())
			if err != nil {
				t.Error(err)
				return
			}
			_ = conn.SetDeadline(time.Now().Add(time.Minute))
			behave(conn)
			strays = append(strays, conn)
		}
	}), jobs, 64)
	for i, conn := range strays {
		if _, err := io.Copy(io.Discard, conn); err != nil && !errors.Is(err, unix.ECONNRESET) {
			t.Errorf("stray %d was not dropped: %v", i, err)
		}
		conn.Close()
	}
	if addr.Addr() != jobs[1].Listen || !bytes.Equal(ranks[1].Memory[0], make([]byte, 64)) {
		t.Errorf("the listener at %v let the bytes %q in", addr, ranks[1].Memory[0])
	}
}

func TestTheListenerIsClosedAfterSetUp(t *testing.T) {
	devices := make([]*device, 2)
	transporttest.Connect(t, openHooked(func(d *device) { devices[d.layout.Job.Rank] = d }), transporttest.Jobs(2), 64)
	for rank, d := range devices {
		if err := d.connector.listener.Close(); !errors.Is(err, net.ErrClosed) {
			t.Errorf("rank %d was still listening", rank)
		}
	}
}

func TestTheReceiverRefusesAWriteOutsideARegion(t *testing.T) {
	devices := make([]*device, 2)
	ranks := transporttest.Connect(t, openHooked(func(d *device) { devices[d.layout.Job.Rank] = d }), transporttest.Jobs(2), 64)
	if _, err := unix.Write(devices[0].streams[0].fds[outgoing], encodeFrame(0, 60, 1, "wagon")); err != nil {
		t.Fatal(err)
	}
	transporttest.Until(t, ranks, func() bool { return len(ranks[0].Events) > 0 && len(ranks[1].Events) > 0 })
	if err := ranks[1].Events[0].Err; !errors.Is(err, transport.ErrRefused) || !strings.Contains(err.Error(), "rank 0") || !strings.Contains(err.Error(), "5 bytes at offset 60") {
		t.Errorf("the receiver got %v", err)
	}
	if err := ranks[0].Events[0].Err; !errors.Is(err, transport.ErrPeerClosed) || !bytes.Equal(ranks[1].Memory[0], make([]byte, 64)) {
		t.Errorf("the sender got %v, and the region holds %q", err, ranks[1].Memory[0])
	}
}

func TestASmallWriteLeavesWithTheNextOrAtThePoll(t *testing.T) {
	devices := make([]*device, 2)
	ranks := transporttest.Connect(t, openHooked(func(d *device) { devices[d.layout.Job.Rank] = d }), transporttest.Jobs(2), 4096)
	for i, c := range []struct{ bytes, queued int }{{smallBytes, 1}, {8, 0}, {smallBytes + 1, 0}, {0, 1}} {
		err := ranks[0].Write(transport.Write{Peer: 1, Bytes: int64(c.bytes)})
		if queued := devices[0].streams[0].queue.Len(); err != nil || queued != c.queued {
			t.Fatalf("after write %d, %d wait instead of %d, and the error is %v", i, queued, c.queued, err)
		}
	}
	transporttest.Until(t, ranks, func() bool { return ranks[1].Count(transport.Arrived) == 4 })
}

// The survivor's own writes fail first, and must not hide what it was sent.
func TestAClosedPeerIsReportedAfterItsWrites(t *testing.T) {
	ranks := transporttest.Connect(t, open, transporttest.Jobs(2), 64)
	transporttest.Post(t, ranks, ranks[0], transport.Write{Peer: 1, Bytes: 64, Tag: 5})
	if err := ranks[0].Close(); err != nil {
		t.Fatal(err)
	}
	for range 3 {
		transporttest.Post(t, ranks, ranks[1], transport.Write{Peer: 0, Bytes: 64})
	}
	transporttest.Until(t, ranks[1:], func() bool { return ranks[1].Count(transport.Failed) > 0 })
	if events := ranks[1].Events; ranks[1].Count(transport.Arrived) != 1 || !errors.Is(events[len(events)-1].Err, transport.ErrPeerClosed) {
		t.Errorf("got %+v", events)
	}
}

func TestSetUpFailures(t *testing.T) {
	for want, damage := range map[string]func(*transport.Job, *transport.Region){
		"rank 0: rail 0 to rank 1 (127.0.0.1 to 127.0.0.1): handshake": func(j *transport.Job, _ *transport.Region) { j.Secret = auth.ParseSecret("another job") },
		"rank 1: TCP needs the address of one interface":               func(j *transport.Job, _ *transport.Region) { j.Listen = netip.IPv4Unspecified() },
		"rank 1: region 0: TCP cannot reach GPU memory":                func(_ *transport.Job, r *transport.Region) { r.GPU = true },
	} {
		jobs := transporttest.Jobs(2)
		region, _ := transporttest.Region(t, 64)
		regions := []transport.Region{region, region}
		damage(&jobs[1], &regions[1])
		for rank, err := range transporttest.Each(2, func(rank int) error {
			_, err := open(t.Context(), jobs[rank], []int{1 - rank}, regions[rank:][:1])
			return err
		}) {
			if err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("rank %d got %v, want %q", rank, err, want)
			}
		}
	}
}

// BenchmarkPlainSockets is the yardstick for BothWays1MB: the same traffic through
// package net, with a goroutine for each direction of each end.
func BenchmarkPlainSockets(b *testing.B) {
	const window, piece = 32 << 20, transport.MeasureWriteBytes
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		b.Fatal(err)
	}
	defer listener.Close()
	var ends [2]net.Conn
	if ends[0], err = net.Dial("tcp", listener.Addr().String()); err == nil {
		ends[1], err = listener.Accept()
	}
	if err != nil {
		b.Fatal(err)
	}
	defer ends[0].Close()
	defer ends[1].Close()
	memory := bytes.Repeat([]byte{1}, 4*window)
	b.SetBytes(piece)
	b.ResetTimer()
	transporttest.Must(b, transporttest.Each(4, func(job int) (err error) {
		for i := 0; i < b.N && err == nil; i++ {
			if buffer := memory[job*window+i*piece%window:][:piece]; job < 2 {
				_, err = ends[job].Write(buffer)
			} else {
				_, err = io.ReadFull(ends[job-2], buffer)
			}
		}
		return err
	}))
}

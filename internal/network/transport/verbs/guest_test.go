//go:build linux

package verbs

import (
	"bytes"
	"context"
	"os/exec"
	"runtime"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
	"github.com/shunter-ep/shunter/internal/network/transport/nic"
	"github.com/shunter-ep/shunter/internal/network/transport/transporttest"
)

// softRoCE returns a rank's driver. Soft-RoCE takes 7 retries as endless. Large writes are
// posted as on InfiniBand, and small ones as on RoCE.
func softRoCE(job transport.Job) (link.Driver, error) {
	settings, err := nic.ReadSettings(func(name string) string {
		return map[string]string{"NCCL_IB_TIMEOUT": "17", "NCCL_IB_RETRY_CNT": "5", "NCCL_IB_ADAPTIVE_ROUTING": "1"}[name]
	})
	if err != nil {
		return nil, err
	}
	scan, err := nic.Host.Scan(settings)
	if err != nil {
		return nil, err
	}
	ports, err := nic.Host.Assign(scan.Ports, settings, nic.LocalRanks{GPUs: []string{""}}, job.Rails)
	if err != nil {
		return nil, err
	}
	return New(ports, settings)
}

func open(ctx context.Context, job transport.Job, peers []int, regions []transport.Region) (transport.Endpoint, error) {
	driver, err := softRoCE(job)
	if err != nil {
		return nil, err
	}
	return link.Connect(ctx, job, driver, peers, regions)
}

// spy keeps the device that its driver opens.
type spy struct {
	link.Driver
	device **device
}

func (s spy) Open(y *link.Layout) (link.Device, error) {
	d, err := s.Driver.Open(y)
	*s.device, _ = d.(*device)
	return d, err
}

// connectPair links two ranks over both rails. Host memory may pose as GPU memory,
// which peermem registers in just the same way.
func connectPair(t *testing.T, asGPU bool) ([]*transporttest.Rank, []*device) {
	devices := make([]*device, 2)
	return transporttest.Connect(t, func(ctx context.Context, job transport.Job, peers []int, regions []transport.Region) (transport.Endpoint, error) {
		regions[0].GPU, regions[0].DmabufFD = asGPU, -1
		driver, err := softRoCE(job)
		if err != nil {
			return nil, err
		}
		return link.Connect(ctx, job, spy{driver, &devices[job.Rank]}, peers, regions)
	}, transporttest.Jobs(2), 16<<10), devices
}

func TestSoftRoCE(t *testing.T) {
	if !transporttest.InGuest(t) {
		return
	}
	t.Run("Contract", func(t *testing.T) { transporttest.Contract(t, open) })
	t.Run("ArrivalsOnTheGPUAreFlushed", testFlush)
	t.Run("TheNICRefusesAWriteOutsideARegion", testRemoteAccess)
	t.Run("ADeadPeerFailsTheLink", testDeadPeer)
	t.Run("LockedMemoryLimit", testLockedMemory)
	t.Run("SetUpNamesALinkThatLosesPackets", testLossyLink)
	t.Run("TheOnlyRailSurvivesAFlap", testFlap)
	t.Run("OneRailGoesDown", testRailDown) // It leaves the guest without that rail.
}

func testFlush(t *testing.T) {
	ranks, devices := connectPair(t, true)
	y := devices[1].layout
	target := at[byte](uintptr(y.Regions[1].Addr.Add(y.FlushTarget().Offset)))
	for i := range 50 {
		// The flush copies the region's first byte, which this write changes.
		ranks[0].Memory[0][0] = byte(i + 1)
		transporttest.Post(t, ranks, ranks[0], transport.Write{Peer: 1, Rail: i % 2, Bytes: 4096})
		transporttest.Until(t, ranks, func() bool { return ranks[1].Count(transport.Arrived) > i && ranks[0].Count(transport.Sent) > i })
		if *target != byte(i+1) {
			t.Fatalf("write %d was reported before a read had followed it", i)
		}
	}
}

func testRemoteAccess(t *testing.T) {
	ranks, devices := connectPair(t, false)
	copy(ranks[0].Memory[0], bytes.Repeat([]byte{1}, 4096))
	if err := devices[0].Post(devices[0].layout.Links[0], transport.Write{Dst: transport.Place{Offset: 16<<10 - 6}, Bytes: 8}); err != nil {
		t.Fatal(err)
	}
	transporttest.Until(t, ranks, func() bool { return len(ranks[0].Events) > 0 })
	if e := ranks[0].Events[0]; e.Kind != transport.Failed || !strings.Contains(e.Err.Error(), "remote access error") {
		t.Errorf("the sender got %+v", e)
	}
	if ranks[1].Count(transport.Arrived) > 0 || !bytes.Equal(ranks[1].Memory[0], make([]byte, 16<<10)) {
		t.Error("the write landed")
	}
}

func testDeadPeer(t *testing.T) {
	ranks, _ := connectPair(t, false)
	if err := ranks[1].Close(); err != nil {
		t.Fatal(err)
	}
	for range 3 {
		transporttest.Post(t, ranks[:1], ranks[0], transport.Write{Peer: 1, Rail: 1, Bytes: 16 << 10})
	}
	transporttest.Until(t, ranks[:1], func() bool { return len(ranks[0].Events) > 0 })
	const want = "rail 1 to rank 1 (rxe1:1 to rxe1:1): a write failed: transport retry counter exceeded"
	if events := ranks[0].Events; len(events) != 1 || events[0].Kind != transport.Failed || !strings.Contains(events[0].Err.Error(), want) {
		t.Errorf("got %+v, want one failure with %q", events, want)
	}
}

// testLockedMemory registers on a thread that has given up CAP_IPC_LOCK. The
// thread ends with the test's goroutine, since it stays locked.
func testLockedMemory(t *testing.T) {
	driver, err := softRoCE(transport.Job{})
	if err != nil {
		t.Fatal(err)
	}
	runtime.LockOSThread()
	header, sets := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
	if err := unix.Capget(&header, &sets[0]); err != nil {
		t.Fatal(err)
	}
	sets[0].Effective &^= 1 << unix.CAP_IPC_LOCK
	if err := unix.Capset(&header, &sets[0]); err != nil {
		t.Fatal(err)
	}
	defer unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY}) //nolint:errcheck // The old value is always allowed.
	region, _ := transporttest.Region(t, 1<<20)
	for _, limit := range []uint64{0, 65536} {
		if err := unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: limit, Max: unix.RLIM_INFINITY}); err != nil {
			t.Fatal(err)
		}
		_, err := link.Connect(t.Context(), transporttest.Jobs(1)[0], driver, nil, []transport.Region{region})
		if err == nil || !strings.Contains(err.Error(), "rxe0:1: registering 1048576 bytes") || !strings.Contains(err.Error(), "ulimit -l") {
			t.Errorf("with a limit of %d: %v", limit, err)
		}
	}
}

func run(t *testing.T, command string) {
	t.Helper()
	if output, err := exec.Command("sh", "-c", command).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v: %s", command, err, output)
	}
}

// testLossyLink gives each rank one device, so that packets cross the bridge.
func testLossyLink(t *testing.T) {
	run(t, "tc qdisc add dev rail0 root netem loss 100%")
	defer run(t, "tc qdisc del dev rail0 root")
	jobs := transporttest.Jobs(2)
	for rank, err := range transporttest.Each(2, func(rank int) error {
		d, err := softRoCE(jobs[rank])
		if err != nil {
			return err
		}
		d.(*driver).ports = d.(*driver).ports[rank:][:1]
		jobs[rank].Timeout = 6 * time.Second
		ep, err := link.Connect(t.Context(), jobs[rank], d, []int{1 - rank}, nil)
		if err == nil {
			_ = ep.Close()
		}
		return err
	}) {
		if err == nil || !strings.Contains(err.Error(), "rail 0 to rank 1 (rxe0:1 to rxe1:1)") {
			t.Errorf("rank %d got %v", rank, err)
		}
	}
}

// testFlap gives each rank one device, and unplugs the second from the bridge for a while.
func testFlap(t *testing.T) {
	devices := make([]*device, 2)
	ranks := transporttest.Connect(t, func(ctx context.Context, job transport.Job, peers []int, regions []transport.Region) (transport.Endpoint, error) {
		d, err := softRoCE(job)
		if err != nil {
			return nil, err
		}
		// Without a limit on retries, a slow guest may take its time to restore the link.
		d.(*driver).ports, d.(*driver).settings.RetryCount = d.(*driver).ports[job.Rank:][:1], 7
		return link.Connect(ctx, job, spy{d, &devices[job.Rank]}, peers, regions)
	}, transporttest.Jobs(2), 4096)
	run(t, "ip link set port1 down")
	transporttest.Until(t, ranks, func() bool { return devices[1].ports[0].down })
	copy(ranks[0].Memory[0], "wagon")
	transporttest.Post(t, ranks, ranks[0], transport.Write{Peer: 1, Bytes: 5})
	run(t, "sleep 1; ip link set port1 up")
	transporttest.Until(t, ranks, func() bool { return len(ranks[0].Events) > 0 && len(ranks[1].Events) > 0 && !devices[1].ports[0].down })
	if ranks[0].Events[0].Kind != transport.Sent || ranks[1].Events[0].Kind != transport.Arrived || string(ranks[1].Memory[0][:5]) != "wagon" {
		t.Errorf("got %+v and %+v", ranks[0].Events, ranks[1].Events)
	}
}

func testRailDown(t *testing.T) {
	ranks, _ := connectPair(t, false)
	run(t, "ip link set rail1 down")
	transporttest.Until(t, ranks, func() bool { return len(ranks[0].Events) > 0 && len(ranks[1].Events) > 0 })
	for _, r := range ranks {
		if e := r.Events[0]; e.Kind != transport.Failed || e.Rail != 1 || !strings.Contains(e.Err.Error(), "rxe1:1 went down") {
			t.Errorf("got %+v", e)
		}
	}
	transporttest.Post(t, ranks, ranks[0], transport.Write{Peer: 1, Bytes: 8})
	transporttest.Until(t, ranks, func() bool { return ranks[1].Count(transport.Arrived) > 0 })
}

//go:build fabric && cgo && linux

package fabric

import (
	"context"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
	"github.com/shunter-ep/shunter/internal/network/transport/nic"
	"github.com/shunter-ep/shunter/internal/network/transport/transporttest"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

func withProvider(job transport.Job, provider string) transport.Job {
	job.Getenv = func(name string) string { return map[string]string{"FI_PROVIDER": provider}[name] }
	return job
}

func openTCP(ctx context.Context, job transport.Job, peers []int, regions []transport.Region) (transport.Endpoint, error) {
	driver, err := New(withProvider(job, "tcp"), nil)
	if err != nil {
		return nil, err
	}
	return link.Connect(ctx, job, driver, peers, regions)
}

func TestContractOnTCP(t *testing.T) { transporttest.Contract(t, openTCP) }

func Benchmark(b *testing.B) { transporttest.Benchmarks(b, openTCP) }

func TestContractOnSoftRoCE(t *testing.T) {
	if !transporttest.InGuest(t) {
		return
	}
	scan, err := nic.Host.Scan(nic.Settings{})
	if err != nil {
		t.Fatal(err)
	}
	open := func(ctx context.Context, job transport.Job, peers []int, regions []transport.Region) (transport.Endpoint, error) {
		driver, err := New(job, scan.Ports[:job.Rails])
		if err != nil {
			return nil, err
		}
		return link.Connect(ctx, job, driver, peers, regions)
	}
	t.Run("LibcIsUntouched", func(t *testing.T) { libcIsUntouched(t, open) })
	transporttest.Contract(t, open)
}

// flushing makes a device treat its first region as GPU memory once it is
// registered, which the tcp provider could not do.
type flushing struct {
	link.Driver
	layout **link.Layout
}

func (f flushing) Open(y *link.Layout) (link.Device, error) {
	opened, err := f.Driver.Open(y)
	if err != nil {
		return nil, err
	}
	d, p := opened.(*device), opened.(*device).ports[0]
	d.gpu, *f.layout = 0, y
	p.self, err = p.insert(p.own.Name)
	return d, err
}

func TestArrivalsOnTheGPUAreFlushed(t *testing.T) {
	layouts := make([]*link.Layout, 2)
	ranks := transporttest.Connect(t, func(ctx context.Context, job transport.Job, peers []int, regions []transport.Region) (transport.Endpoint, error) {
		driver, err := New(withProvider(job, "tcp"), nil)
		if err != nil {
			return nil, err
		}
		return link.Connect(ctx, job, flushing{driver, &layouts[job.Rank]}, peers, regions)
	}, transporttest.Jobs(2), 4096)
	target := mem.At[byte](layouts[1].Regions[1].Addr.Add(layouts[1].FlushTarget().Offset))
	for i := range 50 {
		// The flush copies the region's first byte, which this write changes.
		ranks[0].Memory[0][0] = byte(i + 1)
		transporttest.Post(t, ranks, ranks[0], transport.Write{Peer: 1, Bytes: 4096})
		transporttest.Until(t, ranks, func() bool { return ranks[1].Count(transport.Arrived) > i && ranks[0].Count(transport.Sent) > i })
		if *target != byte(i+1) {
			t.Fatalf("write %d was reported before a read had followed it", i)
		}
	}
}

// firstPortFails damages the test writes of its first port.
type firstPortFails struct{ link.Driver }

type truncating struct{ link.Device }

func (f firstPortFails) Open(y *link.Layout) (link.Device, error) {
	d, err := f.Driver.Open(y)
	return truncating{d}, err
}

func (d truncating) Post(l *link.Link, w transport.Write) error {
	if l.Port == 0 {
		w.Bytes--
	}
	return d.Device.Post(l, w)
}

func TestArrivalsNameTheRightRailWhenOneIsLeftOut(t *testing.T) {
	ranks := transporttest.Connect(t, func(ctx context.Context, job transport.Job, peers []int, regions []transport.Region) (transport.Endpoint, error) {
		job.Rails = 2
		driver, err := New(withProvider(job, "tcp"), nil)
		if err != nil {
			return nil, err
		}
		return link.Connect(ctx, job, firstPortFails{driver}, peers, regions)
	}, transporttest.Jobs(2), 64)
	transporttest.Post(t, ranks, ranks[0], transport.Write{Peer: 1, Bytes: 8, Tag: 7})
	transporttest.Until(t, ranks, func() bool { return len(ranks[1].Events) > 0 })
	if got := ranks[1].Events[0]; got != (transport.Event{Kind: transport.Arrived, Tag: 7}) || len(ranks[1].Rails(0)) != 1 {
		t.Errorf("got %+v over the rails %v", got, ranks[1].Rails(0))
	}
}

func TestWhatCannotBeHadIsNamed(t *testing.T) {
	job := transporttest.Jobs(1)[0]
	if _, err := New(withProvider(job, "pigeon"), nil); err == nil || !strings.Contains(err.Error(), `no provider "pigeon"`) {
		t.Errorf("an unknown provider gave %v", err)
	}
	driver, err := New(withProvider(job, "tcp"), nil)
	if err != nil {
		t.Fatal(err)
	}
	trial, _ := transporttest.Region(t, 4096)
	trial.GPU, trial.DmabufFD = true, -1
	if err := driver.TryGPU(trial); err == nil {
		t.Error("the tcp provider took GPU memory")
	}
}

func TestGoKeepsItsSignalHandlers(t *testing.T) {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGTERM)
	defer signal.Stop(signals)
	if err := load(); err != nil {
		t.Fatal(err)
	}
	if err := syscall.Kill(os.Getpid(), syscall.SIGTERM); err != nil {
		t.Fatal(err)
	}
	select {
	case <-signals:
	case <-time.After(time.Minute):
		t.Error("SIGTERM did not reach Go")
	}
	defer func() {
		if recover() == nil {
			t.Error("a nil dereference did not panic")
		}
	}()
	*mem.At[int](0) = 1
}

func FuzzPeerInfo(f *testing.F) {
	for _, seed := range transporttest.Mutations([]byte(`[{"Provider":"tcp","Name":"AAAA","Bases":[0,0],"Keys":[1,2]}]`)) {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if c, err := parsePeerInfo(data, 0, 2); err == nil && (len(c.Keys) != 2 || len(c.Bases) != 2) {
			t.Errorf("accepted %+v", c)
		}
	})
}

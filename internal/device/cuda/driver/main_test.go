package driver_test

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"os"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/device/cuda/emulator"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

//go:generate nvcc -std=c++17 -ptx -arch=compute_80 -o testdata/probe_sm80.ptx testdata/probe.cu
//go:generate nvcc -std=c++17 -ptx -arch=compute_90 -o testdata/probe_sm90.ptx testdata/probe.cu

var (
	//go:embed testdata/probe_sm80.ptx
	amperePTX string
	//go:embed testdata/probe_sm90.ptx
	hopperPTX string
)

// params is Params in testdata/probe.cu.
type params struct {
	out, in      mem.Addr
	count, value uint32
}

func (p params) bytes() []byte { return mem.Bytes([]params{p}) }

func hasGPU() bool {
	_, err := os.Stat("/dev/nvidiactl")
	return err == nil
}

// load takes the GPU if there is one, and otherwise the emulator.
var load = sync.OnceValue(func() error {
	if !hasGPU() {
		library, err := emulator.BuildFrom("testdata/probe.cu")
		if err == nil {
			err = emulator.Install(library)
		}
		if err != nil {
			return err
		}
	}
	return driver.Load(map[string]string{"SHUNTER_TEST_DEFAULT": "taken", "PATH": "not taken"})
})

// A rig is an entered context with a stream.
type rig struct {
	*driver.Context
	t      testing.TB
	props  driver.Properties
	stream driver.Stream
}

func newRig(t testing.TB) *rig {
	t.Helper()
	err := load()
	testenv.Need(t, !errors.Is(err, emulator.ErrUnavailable), fmt.Sprint(err))
	check(t, err)
	device := must(driver.GetDevice(0))
	r := &rig{Context: must(driver.Open(device)), t: t, props: must(device.Properties())}
	check(t, r.Enter())
	t.Cleanup(func() {
		r.Leave()
		check(t, r.Close())
	})
	r.stream = r.newStream()
	return r
}

// eachTarget runs a test with each build of the kernels that the GPU can run.
func eachTarget(t *testing.T, test func(t *testing.T, r *rig, m driver.Module)) {
	for major, ptx := range map[int]string{8: amperePTX, 9: hopperPTX} {
		t.Run(fmt.Sprintf("sm%d0", major), func(t *testing.T) {
			r := newRig(t)
			test(t, r, r.module(major, ptx))
		})
	}
}

func (r *rig) module(major int, ptx string) driver.Module {
	if r.props.Major < major {
		r.t.Skipf("%s is too old for sm_%d0", r.props.Name, major)
	}
	m := must(r.LoadModule(ptx))
	r.t.Cleanup(func() { check(r.t, r.UnloadModule(m)) })
	return m
}

func (r *rig) kernel(name string) driver.Function {
	return must(r.Function(r.module(8, amperePTX), name))
}

func (r *rig) newStream() driver.Stream {
	s := must(r.NewStream(0))
	r.t.Cleanup(func() { check(r.t, r.DestroyStream(s)) })
	return s
}

func (r *rig) event(e driver.Event, err error) driver.Event {
	check(r.t, err)
	r.t.Cleanup(func() { check(r.t, r.DestroyEvent(e)) })
	return e
}

// pinned returns zeroed host words, and their address on the device.
func (r *rig) pinned(words int) ([]uint32, mem.Addr) {
	pages := must(unix.Mmap(-1, 0, 4*words, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_ANON))
	host := mem.Of(pages)
	check(r.t, r.HostRegister(host, int64(len(pages))))
	r.t.Cleanup(func() { check(r.t, errors.Join(r.HostUnregister(host), unix.Munmap(pages))) })
	return mem.Slice[uint32](host, words), must(r.HostGetDevicePointer(host))
}

func (r *rig) upload(words []uint32) mem.Addr {
	a := must(r.MemAlloc(int64(4 * len(words))))
	r.t.Cleanup(func() { check(r.t, r.MemFree(a)) })
	host, _ := r.pinned(len(words))
	copy(host, words)
	check(r.t, r.MemcpyAsync(a, mem.Of(host), int64(4*len(words)), r.stream))
	r.sync()
	return a
}

func (r *rig) download(a mem.Addr, words int) []uint32 {
	host, _ := r.pinned(words)
	check(r.t, r.MemcpyAsync(mem.Of(host), a, int64(4*words), r.stream))
	r.sync()
	return host
}

func (r *rig) sync() {
	r.t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	check(r.t, r.Synchronize(ctx, r.stream))
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func sequence(n int) []uint32 {
	words := make([]uint32, n)
	for i := range words {
		words[i] = uint32(i)
	}
	return words
}

// wantSequence checks that the words count up from first.
func wantSequence(t *testing.T, words []uint32, first uint32) {
	t.Helper()
	for i, got := range words {
		if want := first + uint32(i); got != want {
			t.Fatalf("word %d is %#x, want %#x", i, got, want)
		}
	}
}

package driver_test

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got the error %v, want one with %q", err, text)
	}
}

func TestDevice(t *testing.T) {
	r := newRig(t)
	p := r.props
	major, minor := driver.Version()
	t.Logf("CUDA %d.%d, %+v", major, minor, p)
	if major < 12 || p.Name == "" || p.UUID == [16]byte{} || p.SMs < 1 || p.Major < 8 || p.SharedBytes < 48<<10 || p.L2Bytes < 1 ||
		!regexp.MustCompile(`^[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.\d$`).MatchString(p.PCIBusID) {
		t.Error("these properties are not those of a supported GPU")
	}
	if !must(r.Device().CanAccessPeer(r.Device())) {
		t.Error("the GPU cannot access itself")
	}
	_, err := driver.GetDevice(must(driver.DeviceCount()))
	wantError(t, err, "there is no GPU")
}

func TestDefaultsReachCAndReplaceNothing(t *testing.T) {
	newRig(t)
	var getenv func(string) string
	purego.RegisterLibFunc(&getenv, purego.RTLD_DEFAULT, "getenv")
	if got := getenv("SHUNTER_TEST_DEFAULT"); got != "taken" {
		t.Errorf("C sees %q", got)
	}
	if got := getenv("PATH"); got != os.Getenv("PATH") {
		t.Errorf("PATH became %q", got)
	}
}

func TestLeaveRestoresTheThread(t *testing.T) {
	runtime.LockOSThread()
	t.Cleanup(runtime.UnlockOSThread)
	r := newRig(t)
	expect := func(when string, want bool) {
		if got, err := driver.HasCurrentContext(); err != nil || got != want {
			t.Errorf("%s, a context is current: %v, %v", when, got, err)
		}
	}
	other := must(driver.Open(r.Device()))
	for _, c := range []*driver.Context{r.Context, other} {
		check(t, c.Enter())
		c.Leave()
		expect("after an inner Leave", true)
	}
	check(t, errors.Join(other.Close(), other.Close()))
	r.Leave()
	expect("after the last Leave", false)
	_, err := r.MemAlloc(16)
	check(t, r.Enter())
	wantError(t, err, "CUDA_ERROR_INVALID_CONTEXT")
}

func TestErrors(t *testing.T) {
	r := newRig(t)
	_, err := r.MemAlloc(1 << 42)
	wantError(t, err, "cuMemAlloc_v2: out of memory (CUDA_ERROR_OUT_OF_MEMORY, 2)")
	if !driver.HasCode(err, driver.CodeOutOfMemory) {
		t.Errorf("%v lacks its code", err)
	}
	_, err = r.LoadModule(".version 8.0\n.target sm_70\n.address_size 64\nnonsense;\n")
	wantError(t, err, "218): ")
	_, err = r.Function(r.module(8, amperePTX), "absent")
	wantError(t, err, "kernel absent")
	add := r.kernel("add")
	wantError(t, r.Launch(add, 1, 1, 0, r.stream, make([]byte, 16)), "takes 24 bytes of parameters, not 16")
	wantError(t, r.Launch(add, 1, 1, 0, r.stream, make([]byte, 2049)), "the limit is 2048")
	wantError(t, r.Launch(add, 1, 512, 0, r.stream, params{}.bytes()), "kernel add: cuLaunchKernel")
	wantError(t, r.Launch(add, 1, 1, 49<<10, r.stream, params{}.bytes()), "kernel add: cuLaunchKernel")
	wantError(t, r.SetMaxDynamicShared(add, r.props.SharedBytes+1), "cuFuncSetAttribute")
}

func TestMemory(t *testing.T) {
	r := newRig(t)
	if free, total, err := r.MemGetInfo(); err != nil || free <= 0 || free > total {
		t.Errorf("%d of %d bytes are free: %v", free, total, err)
	}
	a := r.upload(sequence(1024))
	want := driver.PointerInfo{OnDevice: true, Device: r.Device(), Start: a, Bytes: 4096}
	if got := must(r.PointerInfo(a + 100)); got != want {
		t.Errorf("device memory is %+v, want %+v", got, want)
	}
	host, _ := r.pinned(1024)
	if got := must(r.PointerInfo(mem.Of(host))); !got.Pinned || got.OnDevice {
		t.Errorf("pinned memory is %+v", got)
	}
	if err := r.HostRegister(mem.Of(host), 4096); !driver.HasCode(err, driver.CodeAlreadyRegistered) {
		t.Errorf("a second registration gave %v", err)
	}
	pageable := must(unix.Mmap(-1, 0, 4096, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON))
	defer func() { check(t, unix.Munmap(pageable)) }()
	if got := must(r.PointerInfo(mem.Of(pageable))); got != (driver.PointerInfo{}) {
		t.Errorf("ordinary memory is %+v", got)
	}

	pooled := must(r.MemAllocAsync(4096, r.stream))
	check(t, r.MemcpyAsync(pooled, a, 4096, r.stream))
	check(t, r.MemsetD8Async(pooled, 0xEE, 3, r.stream))
	check(t, r.MemcpyAsync(mem.Of(pageable), pooled, 4096, r.stream))
	check(t, r.MemFreeAsync(pooled, r.stream))
	r.sync()
	words := mem.Slice[uint32](mem.Of(pageable), 1024)
	wantSequence(t, words[:1], 0xEEEEEE)
	wantSequence(t, words[1:], 1)
}

// mapped maps a handle, which it then releases, until the test ends.
func (r *rig) mapped(h driver.Handle, bytes int64) mem.Addr {
	a := must(r.MemAddressReserve(bytes))
	check(r.t, errors.Join(r.MemMap(a, bytes, h), r.MemSetAccess(a, bytes, r.Device()), r.MemRelease(h)))
	r.t.Cleanup(func() { check(r.t, errors.Join(r.MemUnmap(a, bytes), r.MemAddressFree(a, bytes))) })
	return a
}

func TestMemoryCrossesProcesses(t *testing.T) {
	r := newRig(t)
	bytes := must(r.MemGranularity())
	if os.Getenv("SHUNTER_TEST_IMPORTER") != "" {
		a := r.mapped(must(r.MemImport(3)), bytes)
		check(t, r.Launch(r.kernel("add"), 1, 256, 0, r.stream, params{a, a, 256, 7}.bytes()))
		r.sync()
		return
	}
	h := must(r.MemCreate(bytes, false))
	exported := os.NewFile(uintptr(must(r.MemExport(h))), "GPU memory")
	defer exported.Close()
	a := r.mapped(h, bytes)
	if got := must(r.PointerInfo(a + 8)); !got.OnDevice || got.Start != a || got.Bytes != bytes {
		t.Errorf("mapped memory is %+v", got)
	}
	check(t, r.MemcpyAsync(a, r.upload(sequence(256)), 1024, r.stream))
	r.sync()
	child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$", "-test.timeout=1m")
	child.Env = append(os.Environ(), "SHUNTER_TEST_IMPORTER=1")
	child.ExtraFiles = []*os.File{exported}
	if out, err := child.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	wantSequence(t, r.download(a, 256), 7)
}

func TestDMABuf(t *testing.T) {
	r := newRig(t)
	bytes := must(r.MemGranularity())
	fd, err := r.DMABuf(r.mapped(must(r.MemCreate(bytes, r.props.RDMA)), bytes), bytes)
	if !r.props.DMABuf || !r.props.RDMA {
		wantError(t, err, "cuMemGetHandleForAddressRange")
		return
	}
	check(t, err)
	check(t, unix.Close(fd))
}

func TestStreamsWait(t *testing.T) {
	r := newRig(t)
	gated, add, data := r.newStream(), r.kernel("add"), r.upload(sequence(256))
	gate, gateOnDevice := r.pinned(1)
	defer atomic.StoreUint32(&gate[0], 1)
	start, end := r.event(r.NewTimingEvent()), r.event(r.NewTimingEvent())

	gate[0] = 0xFFFFFFFF // This is before 1, on wrap.
	check(t, r.EventRecord(start, r.stream))
	r.sync()
	check(t, r.StreamWaitValue32(gated, gateOnDevice, 1, driver.WaitAtLeast))
	check(t, r.StreamWaitValue32(gated, gateOnDevice, 1, driver.WaitEqual))
	check(t, r.Launch(add, 1, 256, 0, gated, params{data, data, 256, 5}.bytes()))
	check(t, r.EventRecord(end, gated))
	check(t, r.StreamWaitEvent(r.stream, end))

	const held = 20 * time.Millisecond
	ctx, cancel := context.WithTimeout(t.Context(), held)
	defer cancel()
	if err := r.Synchronize(ctx, r.stream); !errors.Is(err, context.DeadlineExceeded) || must(r.EventQuery(end)) {
		t.Fatalf("work passed a closed gate: %v", err)
	}
	atomic.StoreUint32(&gate[0], 1)
	wantSequence(t, r.download(data, 256), 5)
	if elapsed := must(r.Elapsed(start, end)); elapsed < held/2 || elapsed > time.Minute || !must(r.EventQuery(end)) {
		t.Errorf("a wait of %v was timed at %v", held, elapsed)
	}
}

func TestGraphForksAndReplays(t *testing.T) {
	for _, mode := range []driver.CaptureMode{driver.CaptureThreadLocal, driver.CaptureRelaxed} {
		r := newRig(t)
		side, add, event := r.newStream(), r.kernel("add"), r.event(r.NewEvent())
		data := r.upload(sequence(512))
		result, _ := r.pinned(512)
		_, gate := r.pinned(1)

		check(t, r.BeginCapture(r.stream, mode))
		check(t, r.StreamWaitValue32(r.stream, gate, 0, driver.WaitEqual))
		check(t, errors.Join(r.EventRecord(event, r.stream), r.StreamWaitEvent(side, event)))
		_, id, _ := r.CaptureInfo(r.stream)
		if capturing, sideID, err := r.CaptureInfo(side); !capturing || sideID != id || err != nil {
			t.Errorf("the fork captures: %v, with the id %d against %d: %v", capturing, sideID, id, err)
		}
		check(t, r.Launch(add, 1, 256, 0, r.stream, params{data, data, 256, 1}.bytes()))
		check(t, r.Launch(add, 1, 256, 0, side, params{data + 1024, data + 1024, 256, 1}.bytes()))
		check(t, errors.Join(r.EventRecord(event, side), r.StreamWaitEvent(r.stream, event)))
		check(t, r.MemcpyAsync(mem.Of(result), data, 2048, r.stream))
		graph := must(r.EndCapture(r.stream))
		if capturing, _, err := r.CaptureInfo(side); capturing || err != nil {
			t.Errorf("the fork still captures: %v", err)
		}

		replay := must(r.Instantiate(graph))
		check(t, r.DestroyGraph(graph))
		for range 100 {
			check(t, r.GraphLaunch(replay, r.stream))
		}
		check(t, r.DestroyGraphExec(replay))
		r.sync()
		wantSequence(t, result, 100)
	}
}

func TestCaptureRefusesIllegalCalls(t *testing.T) {
	r := newRig(t)
	side, event, data := r.newStream(), r.event(r.NewEvent()), r.upload(sequence(1))
	for name, misuse := range map[string]func() error{
		"query":    func() error { _, err := r.StreamQuery(r.stream); return err },
		"allocate": func() error { _, err := r.MemAlloc(16); return err },
		"query an event": func() error {
			check(t, r.EventRecord(event, r.stream))
			_, err := r.EventQuery(event)
			return err
		},
	} {
		check(t, r.BeginCapture(r.stream, driver.CaptureThreadLocal))
		refusal := misuse()
		if _, err := r.EndCapture(r.stream); refusal == nil || err == nil {
			t.Errorf("%s gave %v, and the capture %v", name, refusal, err)
		}
	}
	check(t, r.BeginCapture(r.stream, driver.CaptureRelaxed))
	check(t, errors.Join(r.EventRecord(event, r.stream), r.StreamWaitEvent(side, event), r.MemsetD8Async(data, 0, 4, side)))
	_, err := r.EndCapture(r.stream)
	wantError(t, err, "904")
}

func TestHotCallsAllocateNothing(t *testing.T) {
	r := newRig(t)
	add, event := r.kernel("add"), r.event(r.NewEvent())
	data := r.upload(make([]uint32, 1))
	calls := map[string]func() error{
		"Launch": func() error {
			p := params{}
			return r.Launch(add, 1, 1, 0, r.stream, unsafe.Slice((*byte)(unsafe.Pointer(&p)), unsafe.Sizeof(p)))
		},
		"Enter":             func() error { r.Leave(); return r.Enter() },
		"EventRecord":       func() error { return r.EventRecord(event, r.stream) },
		"EventQuery":        func() error { _, err := r.EventQuery(event); return err },
		"StreamWaitEvent":   func() error { return r.StreamWaitEvent(r.stream, event) },
		"StreamWaitValue32": func() error { return r.StreamWaitValue32(r.stream, data, 0, driver.WaitEqual) },
		"StreamQuery":       func() error { _, err := r.StreamQuery(r.stream); return err },
		"CaptureInfo":       func() error { _, _, err := r.CaptureInfo(r.stream); return err },
		"PointerInfo":       func() error { _, err := r.PointerInfo(data); return err },
		"MemsetD8Async":     func() error { return r.MemsetD8Async(data, 0, 4, r.stream) },
	}
	if r.props.Major >= 9 {
		dependent, p := must(r.Function(r.module(9, hopperPTX), "add")), params{}.bytes()
		calls["LaunchDependent"] = func() error { return r.LaunchDependent(dependent, 1, 1, 0, r.stream, p) }
	}
	for name, call := range calls {
		// The race detector makes purego's pool drop one object in four, which rounds down to none.
		if n := testing.AllocsPerRun(1000, func() { check(t, call()) }); n != 0 {
			t.Errorf("%s allocates %v times", name, n)
		}
	}
	r.sync()
}

func TestLoadExplainsItself(t *testing.T) {
	if want := os.Getenv("SHUNTER_TEST_WANT"); want != "" {
		wantError(t, driver.Load(nil), want)
		return
	}
	newRig(t)
	cases := map[string]string{"CUDA_VISIBLE_DEVICES=": "no CUDA device"}
	if !hasGPU() {
		cases = map[string]string{
			"LD_LIBRARY_PATH=":               "no CUDA d",
			"SHUNTER_EMULATOR_GPUS=0":        "no CUDA device",
			"SHUNTER_EMULATOR_VERSION=12020": "supports CUDA 12.2, but 12.4 is needed",
		}
	}
	for setting, want := range cases {
		child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$", "-test.timeout=1m")
		child.Env = append(os.Environ(), setting, "SHUNTER_TEST_WANT="+want)
		if out, err := child.CombinedOutput(); err != nil {
			t.Errorf("with %s: %v: %s", setting, err, out)
		}
	}
}

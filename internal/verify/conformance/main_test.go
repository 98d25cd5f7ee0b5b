package conformance

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"runtime/debug"
	"slices"
	"sync"
	"testing"

	"github.com/ebitengine/purego"

	"github.com/shunter-ep/shunter/internal/device/cpu/simd"
	"github.com/shunter-ep/shunter/internal/device/cuda"
	"github.com/shunter-ep/shunter/internal/device/cuda/emulator"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

var (
	seed      = flag.Int("seed", 1, "the seed of the random cases")
	moreCases = flag.Float64("cases", 1, "a factor for the number of random cases")
)

func TestMain(m *testing.M) {
	if order := os.Getenv(childVariable); order != "" {
		if err := serve(order); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	os.Exit(m.Run())
}

// path is a code path, and what runs it.
type path struct {
	Kernels string
	// GPU is set for the emulator too.
	GPU, Emulated bool
}

func (p path) realGPU() bool { return p.GPU && !p.Emulated }

// leads reports whether the path also runs the tests in which the paths of its
// device do not differ.
func (p path) leads() bool { return p.Kernels == "hopper" || p.Kernels == simd.Available()[0] }

// by returns the value for what runs the path.
func by[T any](p path, cpu, emulated, gpu T) T {
	switch {
	case p.Emulated:
		return emulated
	case p.GPU:
		return gpu
	}
	return cpu
}

// hasDriver reports whether the machine has a CUDA driver of its own.
var hasDriver = sync.OnceValue(func() bool {
	_, err := purego.Dlopen("libcuda.so.1", purego.RTLD_LAZY|purego.RTLD_LOCAL)
	return err == nil
})

// installEmulator does nothing on a machine that has a driver.
var installEmulator = sync.OnceValue(func() error {
	if hasDriver() {
		return nil
	}
	// QEMU's guest inherits this variable, and is too slow to build the emulator itself.
	const built = "SHUNTER_TEST_EMULATOR"
	library, err := os.Getenv(built), error(nil)
	if library == "" {
		if library, err = emulator.Build(); err != nil {
			return err
		}
	}
	return errors.Join(os.Setenv(built, library), os.Setenv("SHUNTER_EMULATOR_GPUS", "2"), emulator.Install(library))
})

// probeGPU leaves a device open, so that groups need not each make a context.
var probeGPU = sync.OnceValues(func() (best string, err error) {
	gpu, err := cuda.Open(cuda.Options{Crowded: true})
	if err != nil {
		return "", err
	}
	return gpu.Info().Kernels, nil
})

// onPaths runs a sub-test for each code path that this machine has, if it is wanted.
func onPaths(t *testing.T, wanted func(path) bool, test func(*testing.T, path)) {
	for _, kernels := range simd.Available() {
		if p := (path{Kernels: kernels}); wanted(p) {
			t.Run(kernels, func(t *testing.T) { test(t, p) })
		}
	}
	for _, kernels := range []string{"hopper", "ampere"} {
		p := path{Kernels: kernels, GPU: true, Emulated: !hasDriver()}
		if !wanted(p) {
			continue
		}
		t.Run(kernels, func(t *testing.T) {
			err := installEmulator()
			testenv.Need(t, !errors.Is(err, emulator.ErrUnavailable), fmt.Sprint(err))
			check(t, err)
			best, err := probeGPU()
			if errors.Is(err, cuda.ErrNoGPU) && p.realGPU() {
				t.Skip(err)
			}
			check(t, err)
			if p.realGPU() && kernels == "hopper" && best != kernels {
				t.Skip("this GPU is older than Hopper")
			}
			test(t, p)
		})
	}
}

// needTier skips the test before a tier, which is one for the CPU and another for the
// emulator. A real GPU runs the test in every tier.
func (p path) needTier(t *testing.T, cpu, emulated testenv.Tier) {
	t.Helper()
	testenv.From(t, by(p, cpu, emulated, testenv.Quick))
}

func everyPath(path) bool { return true }

func underRace() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

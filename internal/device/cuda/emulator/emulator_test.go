package emulator_test

// The tests of package driver run correct programs on the emulator. These run wrong ones.

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/device/cuda/emulator"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

var load = sync.OnceValue(func() error {
	library, err := emulator.BuildFrom("testdata/mistakes.cu")
	if err == nil {
		err = emulator.Install(library)
	}
	if err == nil {
		err = errors.Join(os.Setenv("SHUNTER_EMULATOR_GPUS", "2"), os.Setenv("SHUNTER_EMULATOR_PEERS", "0"))
	}
	if err != nil {
		return err
	}
	return driver.Load(nil)
})

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, pattern string) {
	t.Helper()
	if err == nil || !regexp.MustCompile(pattern).MatchString(err.Error()) {
		t.Fatalf("got the error %v, want one that matches %q", err, pattern)
	}
}

// enter returns a context that no earlier test has failed.
func enter(t *testing.T) *driver.Context {
	err := load()
	testenv.Need(t, !errors.Is(err, emulator.ErrUnavailable), fmt.Sprint(err))
	check(t, err)
	c := must(driver.Open(0))
	check(t, c.Enter())
	t.Cleanup(func() {
		c.Leave()
		check(t, c.Close())
	})
	return c
}

func function(c *driver.Context, name string, paramBytes int) (driver.Function, error) {
	ptx := fmt.Sprintf(".target sm_90\n.visible .entry %s(\n.param .align 8 .b8 p[%d]\n)\n", name, paramBytes)
	return c.Function(must(c.LoadModule(ptx)), name)
}

func finish(c *driver.Context) error {
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	return c.Synchronize(ctx, 0)
}

func TestMistakesAreReported(t *testing.T) {
	for kernel, want := range map[string]string{
		"split_block":         `at mistakes.cu:1[46]: divergent __syncthreads`,
		"split_warp":          `divergent __(ballot_sync|syncwarp)`,
		"deadlock":            `deadlock; thread 0 is the first in __syncwarp at .*; thread 1 is the first in __syncthreads`,
		"partial_mask":        `only full masks`,
		"overrun":             `thread 63: illegal address`,
		"misaligned":          `at mistakes.cu:\d+: misaligned access`,
		"misaligned_load16":   `not aligned to 16 bytes`,
		"shared_index":        `index \d+ is out of bounds`,
		"odd_size":            `24 bytes is not a positive multiple of 16`,
		"past_shared":         `not in shared memory`,
		"past_global":         `not in this GPU's global memory`,
		"no_load":             `deadlock; thread 0 is the first in barrier_wait`,
		"load_not_awaited":    `without a barrier_wait`,
		"store_not_committed": `without a bulk_wait`,
		"source_reused":       `shared memory changed`,
	} {
		t.Run(kernel, func(t *testing.T) {
			c := enter(t)
			params := mem.Bytes([]mem.Addr{must(c.MemAlloc(256))})
			check(t, c.Launch(must(function(c, kernel, 8)), 2, 64, 128, 0, params))
			wantError(t, finish(c), kernel+", block [01], .*"+want)
			_, err := c.MemAlloc(1)
			wantError(t, err, "CUDA_ERROR_LAUNCH_FAILED")
		})
	}
}

// result is on the heap, so its address holds.
var result = make([]uint32, 3)

func TestUndefinedMemoryIsPoison(t *testing.T) {
	c := enter(t)
	words := must(c.MemAlloc(256))
	check(t, c.MemsetD8Async(words+4, 0, 8, 0))
	check(t, c.Launch(must(function(c, "uninitialized", 8)), 1, 1, 128, 0, mem.Bytes([]mem.Addr{words})))
	check(t, c.MemcpyAsync(mem.Of(result), words, 12, 0))
	if !slices.Equal(result, []uint32{0xA5A5A5A5, 0xA5A5A5A5, 0xA5A5A5A5}) {
		t.Errorf("global, static and dynamic memory start as %#x", result)
	}
}

func TestSmallOverrunShowsAtFree(t *testing.T) {
	c := enter(t)
	words := must(c.MemAlloc(8))
	check(t, c.Launch(must(function(c, "overrun", 8)), 1, 2, 0, 0, mem.Bytes([]mem.Addr{words})))
	wantError(t, c.MemFree(words), "past the end of an allocation of 8 bytes")
}

func TestDependentMustAwait(t *testing.T) {
	c := enter(t)
	params := mem.Bytes([]mem.Addr{must(c.MemAlloc(256))})
	check(t, c.LaunchDependent(must(function(c, "uninitialized", 8)), 1, 1, 128, 0, params))
	wantError(t, finish(c), "never awaited its predecessor")
}

func TestStalePTXIsRefused(t *testing.T) {
	_, err := function(enter(t), "overrun", 16)
	wantError(t, err, "regenerate it")
}

func TestGPUsWithoutPeerAccess(t *testing.T) {
	c := enter(t)
	other := must(driver.GetDevice(1))
	if p := must(other.Properties()); p.Name != emulator.DeviceName || must(other.CanAccessPeer(0)) {
		t.Fatalf("the second GPU is %q, or has peer access", p.Name)
	}
	bytes := must(c.MemGranularity())
	a := must(c.MemAddressReserve(bytes))
	check(t, c.MemMap(a, bytes, must(c.MemCreate(bytes, false))))
	wantError(t, c.MemsetD8Async(a, 0, 1, 0), "cannot access")
	wantError(t, c.MemSetAccess(a, bytes, other), "no peer access")
}

var nowhere *int

func TestGoStillPanicsOnNil(t *testing.T) {
	enter(t)
	defer func() {
		if recover() == nil {
			t.Error("a nil pointer did not panic")
		}
	}()
	*nowhere = 1
}

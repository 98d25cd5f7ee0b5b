package shunter_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/shunter-ep/shunter"
	"github.com/shunter-ep/shunter/internal/device/cuda"
	"github.com/shunter-ep/shunter/internal/device/cuda/emulator"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// gpu makes sure of a CUDA driver: the machine's, or else the emulator.
var gpu = sync.OnceValue(func() error {
	if err := emulator.Provide(); err != nil {
		return err
	}
	return cuda.Load(true)
})

func needGPU(t *testing.T) {
	t.Helper()
	err := gpu()
	testenv.Need(t, err == nil, fmt.Sprint("neither a GPU nor its emulator: ", err))
}

func onBothDevices(t *testing.T, test func(t *testing.T, device string)) {
	t.Run(shunter.CPU, func(t *testing.T) { test(t, shunter.CPU) })
	t.Run(shunter.CUDA, func(t *testing.T) {
		needGPU(t)
		test(t, shunter.CUDA)
	})
}

func join(t *testing.T, c shunter.Config) []*shunter.Group {
	t.Helper()
	c.Heap, c.SMs, c.Logger = 32<<20, 2, slog.New(slog.DiscardHandler)
	if c.Timeout == 0 {
		c.Timeout = 30 * time.Second
	}
	groups, err := shunter.JoinLocal(t.Context(), c)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		for _, g := range groups {
			if err := g.Close(); err != nil {
				t.Error(err)
			}
		}
	})
	return groups
}

// onAll runs f on every rank at once, and fails the test if any fails.
func onAll(t *testing.T, groups []*shunter.Group, f func(ctx context.Context, g *shunter.Group) error) {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	failures := make([]error, len(groups))
	var running sync.WaitGroup
	for rank, g := range groups {
		running.Go(func() {
			if err := f(ctx, g); err != nil {
				failures[rank] = fmt.Errorf("rank %d: %w", rank, err)
				cancel()
			}
		})
	}
	running.Wait()
	if err := errors.Join(failures...); err != nil {
		t.Fatal(err)
	}
}

// must is for set-up that cannot fail, on any goroutine.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func upload[T shunter.Number](g *shunter.Group, values []T) shunter.Buffer {
	b := must(g.Alloc(len(mem.Bytes(values))))
	return must(b, shunter.Write(b, values))
}

func download[T shunter.Number](b shunter.Buffer) []T {
	values := make([]T, b.Len()/int(mem.SizeOf[T]()))
	return must(values, shunter.Read(values, b))
}

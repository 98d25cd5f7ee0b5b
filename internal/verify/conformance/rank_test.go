package conformance

import (
	"context"
	"errors"
	"fmt"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/round"
)

// rank plays jobs on one rank of a group. Its methods end the job at the first
// failure, by a panic that play recovers.
type rank struct {
	*engine.Group
	spec   spec
	layers *layers
	ctx    context.Context
	// doing says which call a failure belongs to.
	doing string
	// lost has the ranks that calls are expected to go without.
	lost layout.RankSet

	private, shared arena
	sharedBuffer    *engine.Shared

	gpu    *driver.Context
	second driver.Stream
}

// scripts holds what a job can name.
var scripts = map[string]func(*rank, job){}

// script gives a function a name by which another process can find it.
func script(name string, f func(*rank, job)) string {
	scripts[name] = f
	return name
}

type failure struct{ error }

func newRank(g *engine.Group, s spec, shared *layers) *rank {
	return &rank{Group: g, spec: s, layers: shared}
}

func (r *rank) play(ctx context.Context, j job) (err error) {
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case failure:
			err = fmt.Errorf("rank %d, %s: %w", r.Rank(), r.doing, cause.error)
		default:
			panic(cause)
		}
	}()
	r.ctx, r.doing = ctx, j.Script
	r.forget()
	scripts[j.Script](r, j)
	if budget := max(r.spec.heap(), r.leastHeap()); r.HeapBytes() > budget {
		r.failf("the heap has %d bytes, but its budget is %d", r.HeapBytes(), budget)
	}
	return nil
}

func (r *rank) close() error {
	err := r.Close()
	if r.gpu == nil {
		return err
	}
	if r.second != 0 && r.gpu.Enter() == nil {
		err = errors.Join(err, r.gpu.DestroyStream(r.second))
		r.gpu.Leave()
	}
	return errors.Join(err, r.gpu.Close())
}

func (r *rank) failf(format string, args ...any) { panic(failure{fmt.Errorf(format, args...)}) }

func (r *rank) must(err error) {
	if err != nil {
		panic(failure{err})
	}
}

// barrier waits for the hosts of all ranks.
func (r *rank) barrier() { r.must(r.Member().Agree(r.ctx, nil)) }

// onGPU calls f in the context of the rank's GPU.
func (r *rank) onGPU(f func(*driver.Context) error) {
	if r.gpu == nil {
		gpu, err := driver.GetDevice(r.Device().Info().Ordinal)
		r.must(err)
		r.gpu, err = driver.Open(gpu)
		r.must(err)
	}
	r.must(r.gpu.Enter())
	defer r.gpu.Leave()
	r.must(f(r.gpu))
}

// queue returns where an exchange's calls run.
func (r *rank) queue(x *exchange) device.Queue {
	q := r.Queue()
	q.SMs = x.SMs
	if !x.SecondStream || !r.spec.Path.GPU {
		return q
	}
	if r.second == 0 {
		r.onGPU(func(gpu *driver.Context) (err error) {
			r.second, err = gpu.NewStream(0)
			return err
		})
	}
	q.Stream = device.Stream(r.second)
	return q
}

// leastHeap returns a budget that set-up must accept.
func (r *rank) leastHeap() int64 {
	budget := round.Budget{Topology: r.Topology(), Granule: r.Device().Info().Granule}
	onDevice := budget.Minimum()
	budget.HostMailbox = true
	return max(onDevice, budget.Minimum())
}

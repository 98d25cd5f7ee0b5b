package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/engine/config"
)

// maxCPUHeap bounds the heap of a CPU, whose waves are small. Callers size their
// budgets for GPUs, and gigabytes for each rank of a host would buy nothing.
const maxCPUHeap = 256 << 20

// A joining is a rank's set-up in progress. Rather than call back into the
// caller for an all-gather, it returns to it with a request for one.
type joining struct {
	cancel   context.CancelFunc
	progress chan response
	gathered chan [][]byte
}

var joinings sync.Map // of *joining, by number

// settings resolves the variables that the caller sees, which Go's own copy of
// the environment may lag behind.
func (r *request) settings() (engine.Settings, error) {
	s := engine.Settings{Rank: r.Rank, Size: r.Size, RaiseHeap: true, Getenv: func(name string) string { return r.Environment[name] }}
	return s, s.Resolve()
}

// join starts a rank's set-up, and returns its number.
func join(r *request) (response, error) {
	s, err := r.settings()
	if err != nil {
		return response{}, err
	}
	if s.Device != r.Device {
		s.Device, s.Kernels = r.Device, config.Auto
	}
	if s.Heap == 0 && s.Device == device.CPU {
		s.Heap = min(r.Heap, maxCPUHeap)
	} else if s.Heap == 0 {
		s.Heap = r.Heap
	}
	s.GPU, s.Shrink = r.GPU, r.Shrink
	ctx, cancel := context.WithCancel(context.Background())
	j := &joining{cancel: cancel, progress: make(chan response), gathered: make(chan [][]byte, 1)}
	s.AllGather = j.allGather
	if r.Beside != 0 {
		first := findGroup(r.Beside)
		if first == nil {
			cancel()
			return response{}, engine.ErrClosed
		}
		if lost := first.Lost(); lost != nil {
			cancel()
			return response{}, fmt.Errorf("a second device cannot be set up while the ranks %v are lost; keep all tensors on the first", lost)
		}
		s.AllGather, s.Invitation = first.Member().AllGather, ""
	}
	number := lastNumber.Add(1)
	joinings.Store(number, j)
	go j.run(ctx, number, s)
	return response{Number: number}, nil
}

func (j *joining) run(ctx context.Context, number int64, s engine.Settings) {
	var outcome response
	if rank, err := engine.Join(ctx, s); err != nil {
		outcome.Failure = describe(err)
	} else {
		g := newGroup(rank)
		swapGroup(number, g)
		go g.guard(s.Timeout)
		outcome.Facts = factsOf(g)
	}
	select {
	case j.progress <- outcome:
	case <-ctx.Done():
		_ = closeGroup(number)
	}
}

func (j *joining) allGather(ctx context.Context, mine []byte) ([][]byte, error) {
	select {
	case j.progress <- response{Gather: &mine}:
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	select {
	case all := <-j.gathered:
		return all, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// advance hands over the result of an all-gather, if the request has one. It
// returns the next message to gather, the outcome, or after a while nothing.
func advance(r *request) (response, error) {
	found, ok := joinings.Load(r.Number)
	if !ok {
		return response{}, errors.New("no such set-up is in progress")
	}
	j := found.(*joining)
	if r.Gathered != nil {
		j.gathered <- r.Gathered
	}
	select {
	case step := <-j.progress:
		if step.Gather == nil {
			stopJoining(r.Number)
		}
		return step, nil
	case <-time.After(patience):
		return response{}, nil
	}
}

func stopJoining(number int64) {
	if j, ok := joinings.LoadAndDelete(number); ok {
		j.(*joining).cancel()
	}
}

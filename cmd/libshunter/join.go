package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/engine/config"
)

// A setUp is a rank that is joining its group. When it needs an all-gather, it returns
// to the caller with a request for one, so Go never calls back into Python.
type setUp struct {
	cancel   context.CancelFunc
	progress chan response
	gathered chan [][]byte
}

var setUps sync.Map // of *setUp, by number

// settings resolves the variables that the request carries. Go's own copy of the
// environment does not follow the changes that Python makes.
func (r *request) settings() (engine.Settings, error) {
	s := engine.Settings{Rank: r.Rank, Size: r.Size, RaiseHeap: true, Forwards: r.Forwards, Getenv: func(name string) string { return r.Environment[name] }}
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
	s.SuggestHeap(r.Heap)
	s.GPU, s.Shrink, s.InTurn = r.GPU, r.Shrink, r.InTurn
	ctx, cancel := context.WithCancel(context.Background())
	u := &setUp{cancel: cancel, progress: make(chan response), gathered: make(chan [][]byte, 1)}
	s.AllGather = u.allGather
	if r.Through != 0 {
		first := findGroup(r.Through)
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
	setUps.Store(number, u)
	go u.run(ctx, number, s)
	return response{Number: number}, nil
}

func (u *setUp) run(ctx context.Context, number int64, s engine.Settings) {
	var outcome response
	if rank, err := engine.Join(ctx, s); err != nil {
		outcome.Failure = describe(err)
	} else {
		g := newGroup(rank)
		swapGroup(number, g)
		go g.guard(s.Timeout)
		outcome.Info = infoOf(g)
	}
	select {
	case u.progress <- outcome:
	case <-ctx.Done():
		_ = closeGroup(number)
	}
}

func (u *setUp) allGather(ctx context.Context, mine []byte) ([][]byte, error) {
	select {
	case u.progress <- response{Gather: &mine}:
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	select {
	case all := <-u.gathered:
		return all, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// advance hands over the result of an all-gather, if the request has one. It returns
// the next message to gather or the outcome. After signalInterval it returns neither.
func advance(r *request) (response, error) {
	found, ok := setUps.Load(r.Number)
	if !ok {
		return response{}, errors.New("no such set-up is in progress")
	}
	u := found.(*setUp)
	if r.Gathered != nil {
		u.gathered <- r.Gathered
	}
	select {
	case next := <-u.progress:
		if next.Gather == nil {
			stopSetUp(r.Number)
		}
		return next, nil
	case <-time.After(signalInterval):
		return response{}, nil
	}
}

func stopSetUp(number int64) {
	if u, ok := setUps.LoadAndDelete(number); ok {
		u.(*setUp).cancel()
	}
}

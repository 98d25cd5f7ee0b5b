package main

import (
	"context"
	"errors"
	"sync"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// sharedBuffers are a group's shared buffers, by address. They last as long as it does.
type sharedBuffers struct{ byAddress sync.Map }

// allocShared makes a shared buffer of Shared.Bytes, and returns its address.
func allocShared(ctx context.Context, g *group, a *arguments) (uint64, error) {
	shared, err := g.AllocShared(ctx, a.Shared.Bytes)
	if err != nil {
		return 0, err
	}
	g.shared.byAddress.Store(shared.Span.Addr, shared)
	return uint64(shared.Span.Addr), nil
}

// find returns the buffer that starts at an address, or nil for the address 0.
func (s *sharedBuffers) find(address mem.Addr) (*engine.Shared, error) {
	if address == 0 {
		return nil, nil
	}
	shared, ok := s.byAddress.Load(address)
	if !ok {
		return nil, errors.New("its rows do not lie in one of the group's shared buffers")
	}
	return shared.(*engine.Shared), nil
}

package cuda

import (
	"context"
	"errors"
	"math"

	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// relayer queues the relays of split calls on a stream of its own, while their callers compute. It is a
// goroutine because a launch may block, which the proxy must not. A relay that it fails to
// start is run by the call's receive half, which then also reports what is wrong with the GPU.
type relayer struct {
	rounds chan layout.Round
	// quit takes the context of a stop, and ended is closed after that. Both are nil while it is stopped.
	quit  chan context.Context
	ended chan struct{}
}

// Relay implements device.Device.
func (d *Device) Relay(r layout.Round) {
	select {
	case d.relayer.rounds <- r:
	default:
	}
}

func (r *relayer) start(d *Device) error {
	c, err := driver.Open(d.memory.Device())
	if err != nil {
		return err
	}
	var stream driver.Stream
	if err = c.Enter(); err == nil {
		stream, err = c.NewStream(math.MinInt16)
		c.Leave()
	}
	if err != nil {
		return errors.Join(err, c.Close())
	}
	// The rounds of the epoch before mean nothing in this one.
	for len(r.rounds) > 0 {
		<-r.rounds
	}
	r.quit, r.ended = make(chan context.Context), make(chan struct{})
	go r.run(c, stream, d.kernels.relayDeferred, max(d.share.sms/4, 1), layout.DeferredRelay{State: d.params.Group.State})
	return nil
}

func (r *relayer) run(c *driver.Context, stream driver.Stream, k kernel, blocks int, argument layout.DeferredRelay) {
	defer close(r.ended)
	defer c.Close()
	for {
		select {
		case argument.Round = <-r.rounds:
			// If a wait has failed since the proxy asked, the kernel finds its relay taken.
			if c.Enter() == nil {
				_ = c.Launch(k.function, blocks, k.warps*lanes, 0, stream, mem.BytesOf(&argument))
				c.Leave()
			}
		case ctx := <-r.quit:
			if c.Enter() == nil {
				// A relay waits for nobody, so it ends soon even if the context has.
				ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), abortGrace)
				_ = errors.Join(c.Synchronize(ctx, stream), c.DestroyStream(stream))
				cancel()
				c.Leave()
			}
			return
		}
	}
}

// stop returns once no relay runs.
func (r *relayer) stop(ctx context.Context) {
	if r.quit != nil {
		r.quit <- ctx
		<-r.ended
		r.quit, r.ended = nil, nil
	}
}

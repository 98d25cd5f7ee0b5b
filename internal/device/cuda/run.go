package cuda

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/clock"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/sys/shm"
)

// paceSteps bounds how far the host runs ahead in a call of many waves: it stays
// within twice as many steps. A full queue would block it inside the driver,
// where no context can end the wait.
const paceSteps = 160

// Run implements device.Device.
func (d *Device) Run(ctx context.Context, c *layout.Call, steps []layout.Step, q device.Queue) error {
	if err := d.steps.Enter(); err != nil {
		return err
	}
	defer d.steps.Leave()
	stream := driver.Stream(q.Stream)
	if stream == d.stream {
		d.streamMu.Lock()
		defer d.streamMu.Unlock()
	}
	chain, err := d.order.join(d.steps, stream)
	if err != nil {
		return err
	}
	if steps[0].Op != layout.OpWait {
		c.CallState = d.order.callState(chain)
		d.rung()
	}
	if d.params.Call = *c; d.opened != c.Serial {
		d.opened = 0
	}
	l := d.newLauncher(stream, steps, q)
	for i := 0; i < len(steps); {
		if i > 0 && i%paceSteps == 0 && chain == &d.order.eager {
			if err := d.pace(ctx, stream, i/paceSteps); err != nil {
				return err
			}
		}
		taken, err := l.launch(steps[i:])
		if err != nil {
			return err
		}
		i += taken
	}
	return d.order.extend(d.steps, chain, stream, q.Lasting || stream == d.stream)
}

// Share tells the device how many ranks of this process use its GPU.
func (d *Device) Share(ranks int) { d.share.sharers = ranks }

// pace marks the n-th point of a long call, and waits for the one before it.
func (d *Device) pace(ctx context.Context, s driver.Stream, n int) error {
	if err := d.steps.EventRecord(d.order.pace[n%2], s); err != nil || n == 1 {
		return err
	}
	return d.await(ctx, func() (bool, error) { return d.steps.EventQuery(d.order.pace[(n-1)%2]) })
}

// DispatchLayout implements device.Device.
func (d *Device) DispatchLayout(s *layout.DispatchLayout, q device.Queue) error {
	if err := d.steps.Enter(); err != nil {
		return err
	}
	defer d.steps.Leave()
	k, counts := d.kernels.dispatchLayout, int(s.Experts+s.Ranks)+s.Groups()
	return d.steps.Launch(k.function, 1, k.warps*lanes, 4*counts, driver.Stream(q.Stream), mem.BytesOf(s))
}

// Capturing implements device.Device. A GPU that has failed says so in its next step.
func (d *Device) Capturing(s device.Stream) bool {
	if d.steps.Enter() != nil {
		return false
	}
	defer d.steps.Leave()
	capturing, _, _ := d.steps.CaptureInfo(driver.Stream(s))
	return capturing
}

// Sync implements device.Device.
func (d *Device) Sync(ctx context.Context, s device.Stream) error {
	if err := d.steps.Enter(); err != nil {
		return err
	}
	defer d.steps.Leave()
	return d.await(ctx, func() (bool, error) { return d.steps.StreamQuery(driver.Stream(s)) })
}

const (
	hostSpin = 200 * time.Microsecond
	hostNap  = time.Millisecond
	// abortGrace is how long queued work may take to end once its waits fail.
	abortGrace = 5 * time.Second
)

// await polls until done says so. It aborts the group's waits when ctx ends.
func (d *Device) await(ctx context.Context, done func() (bool, error)) error {
	var aborted bool
	var abortedAt clock.Time
	for start := time.Now(); ; pause(time.Since(start), hostSpin, hostNap) {
		if ended, err := done(); ended || err != nil {
			return err
		}
		switch {
		case !aborted && (ctx.Err() != nil || atomic.LoadUint32(&d.control.Abort) != 0):
			aborted, abortedAt = true, clock.Now()
			d.abort()
		case aborted && clock.Since(abortedAt) > abortGrace:
			return fmt.Errorf("the stream was still busy %v after its waits were aborted, with work that is not Shunter's", abortGrace)
		}
	}
}

func (d *Device) abort() { atomic.StoreUint32(&d.control.Abort, 1) }

// pause lets a poller rest between looks: not at all within the time to spin,
// and then for a small share of the time so far, up to a nap.
func pause(waited, spin, nap time.Duration) {
	if waited < spin {
		// It does not yield either, which is slow on a thread that holds a context.
		return
	}
	// Go's own timers round a short sleep up to a millisecond.
	shm.Wait(&never, 0, min(waited/32, nap))
}

// never is a word that nobody changes.
var never uint32

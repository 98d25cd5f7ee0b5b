package cuda

import (
	"context"
	_ "embed" // The kernel is embedded as PTX.
	"errors"
	"math"
	"runtime"
	"sync/atomic"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/sys/shm"
)

//go:generate nvcc -std=c++17 -ptx -arch=compute_80 -o kernels/copy_queue.ptx kernels/copy_queue.cu

//go:embed kernels/copy_queue.ptx
var copyQueuePTX string

// copyBlockRate is the bytes a second that one block of a CopyQueue copies with time to spare.
const copyBlockRate = 12e9

// A CopyQueue copies within a GPU's memory as a NIC would: beside the kernels, and with no
// call of the driver. It is for benchmarks. One goroutine may use Copy and Done, and another the rest.
type CopyQueue struct {
	device   *Device
	memory   device.Segment
	queue    *layout.CopyQueue
	module   driver.Module
	function driver.Function
	stream   driver.Stream
	blocks   int
	// listed and done count the copies since Start.
	listed, done atomic.Uint32
}

// NewCopyQueue returns a queue for that many bytes a second. The rank's calls do without its SMs from now on.
func (d *Device) NewCopyQueue(rate float64) (q *CopyQueue, err error) {
	q = &CopyQueue{device: d, blocks: min(int(math.Ceil(rate/copyBlockRate)), layout.MostCopyBlocks, max(d.share.sms/4, 1))}
	d.share.sms = max(d.share.sms-q.blocks, 1)
	bytes := mem.Align(mem.SizeOf[layout.CopyQueue](), 64<<10)
	if q.memory, err = device.HostSegment(shm.Create(bytes)); err == nil {
		q.memory, err = d.Pin(q.memory, bytes)
	}
	if err != nil {
		return nil, err
	}
	q.queue = mem.At[layout.CopyQueue](q.memory.Addr())
	if err := d.withMemory(func(c *driver.Context) (err error) {
		if q.module, err = c.LoadModule(copyQueuePTX); err != nil {
			return err
		}
		if q.function, err = c.Function(q.module, "shunter_copy_queue"); err != nil {
			return err
		}
		q.stream, err = c.NewStream(math.MinInt16)
		return err
	}); err != nil {
		return nil, errors.Join(err, q.Close())
	}
	return q, nil
}

// Start returns once the queue's kernel runs. Until Stop, nothing may wait for the whole GPU.
func (q *CopyQueue) Start(ctx context.Context) error {
	q.listed.Store(0)
	q.done.Store(0)
	clear(q.queue.Done[:])
	clear(q.queue.Running[:])
	atomic.StoreUint32(&q.queue.Listed, 0)
	argument := q.memory.Addr()
	return q.device.withMemory(func(c *driver.Context) error {
		err := c.Launch(q.function, q.blocks, layout.QueuedCopyWarps*lanes, 0, q.stream, mem.BytesOf(&argument))
		for block := 0; block < q.blocks && err == nil; runtime.Gosched() {
			if atomic.LoadUint32(&q.queue.Running[block]) != 0 {
				block++
			} else if _, err = c.StreamQuery(q.stream); err == nil {
				err = context.Cause(ctx)
			}
		}
		return err
	})
}

// Copy lists a copy of a multiple of 4 bytes, unless the queue has no room. It returns a number for Done.
func (q *CopyQueue) Copy(to, from mem.Addr, bytes int64) (number uint32, ok bool) {
	number = q.listed.Load()
	if int64(number-q.done.Load())+bytes/layout.QueuedCopyBytes+2 > layout.QueuedCopies {
		return 0, false
	}
	for ; bytes > 0; number++ {
		part := min(bytes, layout.QueuedCopyBytes)
		if odd := int64(-from % 16); odd != 0 {
			part = min(part, odd)
		}
		q.queue.Copies[number%layout.QueuedCopies] = layout.QueuedCopy{To: to, From: from, Bytes: uint32(part)}
		to, from, bytes = to.Add(part), from.Add(part), bytes-part
	}
	q.listed.Store(number)
	atomic.StoreUint32(&q.queue.Listed, number)
	return number, true
}

// Done reports whether a copy and all before it have been made.
func (q *CopyQueue) Done(number uint32) bool {
	done := q.done.Load()
	for done < number && atomic.LoadUint32(&q.queue.Done[done%layout.QueuedCopies]) == done+1 {
		done++
	}
	q.done.Store(done)
	return done >= number
}

// Stop ends the queue's kernel.
func (q *CopyQueue) Stop(ctx context.Context) error {
	atomic.StoreUint32(&q.queue.Listed, layout.QueueClosed)
	return q.device.withMemory(func(c *driver.Context) error { return c.Synchronize(context.WithoutCancel(ctx), q.stream) })
}

// Close follows Stop.
func (q *CopyQueue) Close() error {
	return errors.Join(q.device.withMemory(func(c *driver.Context) (err error) {
		if q.stream != 0 {
			err = c.DestroyStream(q.stream)
		}
		if q.module != 0 {
			err = errors.Join(err, c.UnloadModule(q.module))
		}
		return err
	}), q.memory.Close())
}

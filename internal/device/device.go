// Package device says what the engine needs from the hardware that holds rows.
// Package cpu and package cuda provide it, and give the same bytes.
package device

import (
	"context"
	"os"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/sys/shm"
)

// The kinds of device.
const (
	CPU  = "cpu"
	CUDA = "cuda"
)

// Info describes a device.
type Info struct {
	// Kind is CPU or CUDA, Name is the product, and Kernels is the code path.
	Kind, Name, Kernels string
	// UUID and BusID identify a GPU.
	UUID, BusID string
	// Ordinal is a GPU's number in this process.
	Ordinal int
	// Granule is the unit of a segment's size.
	Granule int64
	// Concurrent is set if the device can run two steps of a call at the same time.
	Concurrent bool
}

// Stream is a CUDA stream; zero is the legacy default stream. The CPU ignores it.
type Stream uintptr

// Queue says where steps run.
type Queue struct {
	Stream Stream
	// SMs is the caller's limit on the multiprocessors that a call uses at any one
	// time. With 0 the device chooses them for each step.
	SMs int
	// Overlaps says that the caller runs other kernels beside the call. Without a
	// limit, the call then takes only as many multiprocessors as fill the link.
	Overlaps bool
	// Lasting promises that the stream outlives the group, which saves an event
	// per call for as long as no other stream is used.
	Lasting bool
}

// Segment is memory that the ranks of a node can all map.
type Segment interface {
	Addr() mem.Addr
	// File returns the descriptor by which another rank opens the segment.
	File() *os.File
	Close() error
}

// Device holds one rank's rows and runs its steps. Its caller serializes all
// use but Alloc, Free, Copy, Record and Relay.
type Device interface {
	Info() Info
	// Stream returns the device's own stream.
	Stream() Stream

	// Alloc returns memory that only this rank uses, aligned to 64 bytes.
	Alloc(bytes int64) (mem.Span, error)
	Free(mem.Span) error
	// Copy copies between any two of host and device memory, in the order of the
	// device's own stream, and returns when it is done.
	Copy(dst, src mem.Addr, bytes int64) error

	// Create makes a segment whose first clear bytes are zero. The key names it
	// on all ranks, so that a process maps it once.
	Create(key string, bytes, clear int64) (Segment, error)
	Open(key string, file *os.File, bytes int64) (Segment, error)
	// Renew moves a segment from Create into fresh memory at the same address, so
	// that other processes lose their reach. Nothing may use it meanwhile.
	Renew(own Segment) error
	// Pin lets the device use a segment of host memory at the same address. It
	// takes the segment over, even if it fails.
	Pin(host Segment, bytes int64) (Segment, error)

	// Start gives the device the group's tables, which lie in host memory and
	// stay there until Stop, and its first round. rung is called, if the host can
	// tell, whenever the proxy's doorbell has been rung or is about to be. After Detach
	// it may be called again, with the same control words and sizes.
	Start(g *layout.Group, first layout.Round, rung func()) error
	// Run carries out steps after all that it was given before. A GPU only
	// queues them. A round that fails is reported on the control block, not here.
	Run(ctx context.Context, c *layout.Call, steps []layout.Step, q Queue) error
	// Relay runs the deferred relay of a round, or has it queued apart from the caller's work, unless a
	// step has taken that on. The proxy calls it, once all that the relay needs is there.
	Relay(r layout.Round)
	// DispatchLayout counts where ids lead, or queues that.
	DispatchLayout(s *layout.DispatchLayout, q Queue) error
	// ReadMap turns a routing map of at least one token into ids, or queues that.
	ReadMap(m *layout.MapReading, q Queue) error
	// WriteMap puts the weights of at least one token at their experts, or queues that.
	WriteMap(m *layout.MapReading, q Queue) error
	// Place turns at least one id into a seat, or queues that.
	Place(p *layout.Placing, q Queue) error
	// Capturing reports whether a stream is recording a graph.
	Capturing(s Stream) bool
	// Sync waits for the work on a stream. If ctx ends first it aborts the
	// group's waits, so that it always returns soon.
	Sync(ctx context.Context, s Stream) error
	// PeerBytes returns the bytes that finished steps have moved between this
	// rank and the others of its node.
	PeerBytes() (int64, error)
	// Record fills its argument with the leading bytes of the layout.Recorder, after
	// the work on the device's own stream. Steps may be writing to it meanwhile.
	Record(to []byte) error
	// Stop waits for queued steps, as Sync does. Segments may be closed after it.
	Stop(ctx context.Context)
	// Detach follows Stop, and returns the round of the next send. Until Start, the
	// replay of a graph fails, and touches nothing but this rank's control words.
	Detach() (layout.Round, error)
	Close() error
}

// HostSegment returns the results of shm.Create or shm.Open as a Segment.
func HostSegment(s *shm.Segment, err error) (Segment, error) {
	if err != nil {
		return nil, err
	}
	return s, nil
}

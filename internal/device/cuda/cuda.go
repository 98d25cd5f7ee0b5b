// Package cuda runs a rank's steps as kernels on an NVIDIA GPU. The kernels are
// embedded as PTX, so that only a driver is needed.
package cuda

import (
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"strconv"
	"sync"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// ErrNoGPU is wrapped by the error of Open on a machine without a driver or a GPU.
var ErrNoGPU = errors.New("no GPU")

// Options choose a GPU and its code path.
type Options struct {
	// Kernels is hopper or ampere, or empty for the best that the GPU runs.
	Kernels string
	// Ordinal is the GPU's number. If it is nil, Turn counts round the GPUs.
	Ordinal *int
	Turn    int
	// Crowded says that other ranks run in this process.
	Crowded bool
}

// Device is the GPU of one rank.
type Device struct {
	properties driver.Properties
	info       device.Info
	stream     driver.Stream
	kernels    *kernels
	share      gpuShare

	// steps serves the calls that the caller serializes, placing serves Place, which it
	// serializes apart from those, and memory the others.
	steps    *driver.Context
	placing  *driver.Context
	memory   *driver.Context
	memoryMu sync.Mutex
	// streamMu is held while steps or a copy are queued on the device's own stream.
	streamMu sync.Mutex

	// params is the argument of the next launch; its Group is the device's view.
	params     layout.Params
	control    *layout.ControlBlock
	tables     mem.Span
	order      order
	hostWaiter *hostWaiter
	rung       func()
	relayer    relayer
	// opened is the serial of the call whose return was the latest step that was queued, or 0.
	opened uint64
	// stopClock is nil unless the control block's clock is running.
	stopClock func()
	// recorder holds the layout.Recorder.
	recorder mem.Addr
}

// The driver gives a process this many hardware queues on a GPU.
const (
	queuesVariable = "CUDA_DEVICE_MAX_CONNECTIONS"
	defaultQueues  = 8
	mostQueues     = 32
)

// Load starts the driver, if that has not happened yet. With crowded it asks for
// enough hardware queues to run several ranks in this process.
func Load(crowded bool) error {
	loadOnce.Do(func() {
		var defaults map[string]string
		if queues = defaultQueues; crowded {
			defaults, queues = map[string]string{queuesVariable: strconv.Itoa(mostQueues)}, mostQueues
		}
		if n, err := strconv.Atoi(os.Getenv(queuesVariable)); err == nil {
			queues = min(n, mostQueues)
		}
		loadErr = driver.Load(defaults)
		if errors.Is(loadErr, driver.ErrNoDriver) || errors.Is(loadErr, driver.ErrNoDevice) {
			loadErr = fmt.Errorf("%w: %w", ErrNoGPU, loadErr)
		}
	})
	return loadErr
}

var (
	loadOnce sync.Once
	loadErr  error
	queues   int
)

// CheckQueues returns an error unless that many ranks of this process can share
// a GPU. Without a queue each, one rank's wait would hold up another's send.
func CheckQueues(ranks int) error {
	if ranks <= max(queues, 1) {
		return nil
	}
	return fmt.Errorf("%d ranks of one process share a GPU, but the driver has %d hardware queues for them: "+
		"set %s to at least that, up to %d, or run the ranks as processes", ranks, queues, queuesVariable, mostQueues)
}

// Open returns a rank's GPU with every kernel loaded.
func Open(o Options) (*Device, error) {
	if err := Load(o.Crowded); err != nil {
		return nil, err
	}
	count, err := driver.DeviceCount()
	if err != nil {
		return nil, err
	}
	ordinal := o.Turn % count
	if o.Ordinal != nil {
		ordinal = *o.Ordinal
	}
	if ordinal < 0 || ordinal >= count {
		return nil, fmt.Errorf("there is no GPU %d: this process sees %d", ordinal, count)
	}
	d := &Device{relayer: relayer{rounds: make(chan layout.Round, layout.Slots)}}
	if err := d.open(ordinal, o.Kernels); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

func (d *Device) open(ordinal int, path string) error {
	gpu, err := driver.GetDevice(ordinal)
	if err != nil {
		return err
	}
	if d.properties, err = gpu.Properties(); err != nil {
		return err
	}
	p := &d.properties
	d.share.sms = p.SMs
	if path, err = choosePath(p, path); err != nil {
		return err
	}
	if !p.VMM || !p.POSIXFD || !p.Pools {
		return fmt.Errorf("the driver of %s cannot share or pool its memory; set SHUNTER_DEVICE=cpu to run without it", p.Name)
	}
	d.info = device.Info{
		Kind: device.CUDA, Name: p.Name, Kernels: path, UUID: hex.EncodeToString(p.UUID[:]), BusID: p.PCIBusID, Ordinal: ordinal,
		Concurrent: path == hopper,
	}
	if d.steps, err = driver.Open(gpu); err != nil {
		return err
	}
	if d.placing, err = driver.Open(gpu); err != nil {
		return err
	}
	if d.memory, err = driver.Open(gpu); err != nil {
		return err
	}
	return d.withMemory(func(c *driver.Context) (err error) {
		if d.info.Granule, err = c.MemGranularity(); err != nil {
			return err
		}
		if d.stream, err = c.NewStream(0); err != nil {
			return err
		}
		if d.kernels, err = loadKernels(c, p, path); err != nil {
			return err
		}
		return d.order.open(c)
	})
}

// withMemory calls f in the context that any goroutine may use.
func (d *Device) withMemory(f func(*driver.Context) error) error {
	d.memoryMu.Lock()
	defer d.memoryMu.Unlock()
	if err := d.memory.Enter(); err != nil {
		return err
	}
	defer d.memory.Leave()
	return f(d.memory)
}

// Info implements device.Device.
func (d *Device) Info() device.Info { return d.info }

// Stream implements device.Device.
func (d *Device) Stream() device.Stream { return device.Stream(d.stream) }

// Close implements device.Device.
func (d *Device) Close() error {
	var err error
	if d.tables.Bytes > 0 {
		err = d.Free(d.tables)
	}
	if d.memory != nil {
		err = errors.Join(err, d.withMemory(func(c *driver.Context) error {
			if d.stream == 0 {
				return nil
			}
			return errors.Join(d.settle(c), d.order.close(c), c.DestroyStream(d.stream), d.kernels.release(c))
		}), d.memory.Close())
	}
	for _, c := range []*driver.Context{d.placing, d.steps} {
		if c != nil {
			err = errors.Join(err, c.Close())
		}
	}
	return err
}

// Visible returns the UUIDs of the GPUs that this process sees, by ordinal.
func Visible() []string {
	count, _ := driver.DeviceCount()
	uuids := make([]string, count)
	for ordinal := range uuids {
		gpu, _ := driver.GetDevice(ordinal)
		if p, err := gpu.Properties(); err == nil {
			uuids[ordinal] = hex.EncodeToString(p.UUID[:])
		}
	}
	return uuids
}

// Reaches reports whether the driver lets this GPU use the memory of the GPU with that ordinal.
func (d *Device) Reaches(ordinal int) bool {
	peer, _ := driver.GetDevice(ordinal)
	reaches, _ := d.memory.Device().CanAccessPeer(peer)
	return reaches
}

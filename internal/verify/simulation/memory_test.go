package simulation

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/device/cpu"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// planeBytes is the distance between the slots of a heap that poses as a huge one.
// Its offsets then pass 2^31 and 2^32, though only a few pages are ever touched.
const planeBytes = 1 << 31

// memory is the address space of one history at a time. It has a plane for each
// slot and each relay buffer, and then as much again for everything else.
type memory struct {
	planes, rest mem.Arena
	// devices are kept from one history to the next, since each has a large recorder.
	devices []*cpu.Device
}

func newMemory(t testing.TB) *memory {
	const half = (layout.Slots + layout.RelayBuffers) * planeBytes
	all, err := unix.Mmap(-1, 0, 2*half, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON|unix.MAP_NORESERVE)
	if err != nil {
		t.Fatal(err)
	}
	m := &memory{planes: mem.Arena{Base: mem.Of(all)}, rest: mem.Arena{Base: mem.Of(all[half:])}}
	t.Cleanup(func() {
		for _, d := range m.devices {
			_ = d.Close()
		}
		_ = unix.Munmap(all)
	})
	return m
}

func (m *memory) device(rank int) *cpu.Device {
	for len(m.devices) <= rank {
		d, err := cpu.Open("")
		must(err)
		m.devices = append(m.devices, d)
	}
	return m.devices[rank]
}

func (m *memory) reset() { m.planes.Used, m.rest.Used = 0, 0 }

// take returns bytes that are zero.
func (m *memory) take(bytes int64) mem.Addr {
	at := mem.Take[byte](&m.rest, int(bytes))
	clear(at.Slice(int(bytes)))
	return mem.Addr(at)
}

// slots returns the first of a heap's slots, which have that much room and lie
// stride bytes apart. Relay buffers follow them.
func (m *memory) slots(room, stride, relay int64) mem.Addr {
	if stride != planeBytes {
		return m.take(layout.Slots*stride + layout.RelayBuffers*relay)
	}
	room = max(room, relay)
	at := mem.Take[byte](&m.planes, int(room))
	for plane := range layout.Slots + layout.RelayBuffers {
		clear(at.Add(plane * planeBytes).Slice(int(room)))
	}
	return mem.Addr(at)
}

func bytesAt(at mem.Addr, bytes int64) []byte { return mem.Slice[byte](at, int(bytes)) }

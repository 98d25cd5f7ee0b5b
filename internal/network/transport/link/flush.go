package link

import (
	"slices"

	"github.com/shunter-ep/shunter/internal/network/transport"
)

// GPURegion returns the index of a region on the GPU, or -1.
func (y *Layout) GPURegion() int {
	return slices.IndexFunc(y.Regions, func(r transport.Region) bool { return r.GPU })
}

// FlushTarget returns a byte of host memory that a flush may fill. It lies in the
// transport's own region, past all that the test writes use.
func (y *Layout) FlushTarget() transport.Place {
	return transport.Place{Region: len(y.Regions) - 1, Offset: int64(len(y.Links)) * probeStride}
}

// Flush holds back one port's arrivals until they are visible on the GPU. A
// completion goes to host memory and can overtake its data on the way to the GPU.
// A read of GPU memory by the same NIC cannot, so once a read that started after
// an arrival has finished, that arrival is safe to report.
type Flush struct {
	held Queue[arrival]
	// covered is the number of held arrivals that the running read follows.
	covered int
}

type arrival struct {
	from *Link
	tag  transport.Tag
}

// Hold keeps an arrival for the next read.
func (f *Flush) Hold(from *Link, tag transport.Tag) { f.held.Push(arrival{from, tag}) }

// Due reports whether a read must be started.
func (f *Flush) Due() bool { return f.covered == 0 && f.held.Len() > 0 }

// Started notes that a read was started.
func (f *Flush) Started() { f.covered = f.held.Len() }

// Finished reports the arrivals that came before the read was started.
func (f *Flush) Finished(y *Layout) {
	for ; f.covered > 0; f.covered-- {
		a := f.held.Pop()
		y.Arrived(a.from, a.tag)
	}
}

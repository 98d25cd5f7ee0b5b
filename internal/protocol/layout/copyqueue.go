package layout

import "github.com/shunter-ep/shunter/internal/sys/mem"

// The sizes of a CopyQueue.
const (
	QueuedCopies = 1 << 14
	// QueuedCopyBytes is the most that one warp copies at a time.
	QueuedCopyBytes = 8 << 10
	QueuedCopyWarps = 20
	MostCopyBlocks  = 64
)

// QueueClosed ends the kernel that serves a CopyQueue.
const QueueClosed uint32 = 0xFFFFFFFF

// CopyQueue lies in host memory. Through it, a benchmark's stand-in for a NIC has a kernel move bytes.
type CopyQueue struct {
	// Listed counts the copies that the host has asked for, or is QueueClosed.
	Listed uint32
	_      [31]uint32
	// Running is set, by block, once the kernel has started.
	Running [MostCopyBlocks]uint32
	// Copies is a ring. Done has one more than the number of the copy that was made last from each place.
	Copies [QueuedCopies]QueuedCopy
	Done   [QueuedCopies]uint32
}

// QueuedCopy is one copy of a multiple of 4 bytes.
type QueuedCopy struct {
	To, From mem.Addr
	Bytes    uint32
	_        [3]uint32
}

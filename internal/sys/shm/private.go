package shm

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/sys/limits"
)

// Private returns zeroed, page-aligned memory that only this process can see, on
// huge pages where the system grants them. Pages are committed when they are
// first touched. Zero bytes give nil. The caller releases it with Free.
func Private(bytes int64) ([]byte, error) {
	if bytes == 0 {
		return nil, nil
	}
	data, err := unix.Mmap(-1, 0, int(bytes), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return nil, fmt.Errorf("map %d bytes of memory: %w", bytes, limits.Explain(err))
	}
	adviseHuge(data)
	return data, nil
}

// Free releases memory from Private. data must have the address and length that
// Private returned.
func Free(data []byte) error {
	if len(data) == 0 {
		return nil
	}
	if err := unix.Munmap(data); err != nil {
		return fmt.Errorf("free %d bytes of memory: %w", len(data), err)
	}
	return nil
}

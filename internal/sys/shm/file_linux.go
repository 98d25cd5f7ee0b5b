package shm

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// newFile returns a memfd whose size is fixed, so that no peer can take pages
// from under a mapping.
func newFile(bytes int64) (*os.File, error) {
	const name = "shunter"
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	file := os.NewFile(uintptr(fd), name)
	err = errors.Join(file.Chmod(0o600), file.Truncate(bytes))
	if err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

func isSegment(fd int, _ *unix.Stat_t) bool {
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	return err == nil && seals&unix.F_SEAL_SHRINK != 0
}

// commit allocates the pages of data, which maps file from the offset at.
func commit(file *os.File, at int64, data []byte) error {
	collapse(data)
	// Only a fault through the mapping sees the advice to use huge pages. Kernels
	// before 5.14 refuse this call, and fallocate then does the work or gives the
	// reason why it cannot be done.
	if unix.Madvise(data, unix.MADV_POPULATE_WRITE) == nil {
		return nil
	}
	for {
		if err := unix.Fallocate(int(file.Fd()), 0, at, int64(len(data))); !errors.Is(err, unix.EINTR) {
			return os.NewSyscallError("fallocate", err)
		}
	}
}

// collapse makes huge pages of data, which Linux does from 6.1 even where it takes
// no advice for shared memory. It needs one small page in each to start from. A
// refusal costs only speed.
func collapse(data []byte) {
	for ; len(data) >= hugePage; data = data[hugePage:] {
		if unix.Madvise(data[:1], unix.MADV_POPULATE_WRITE) != nil || unix.Madvise(data[:hugePage], unix.MADV_COLLAPSE) != nil {
			return
		}
	}
}

// adviseHuge asks for huge pages. A refusal costs only speed.
func adviseHuge(data []byte) { _ = unix.Madvise(data, unix.MADV_HUGEPAGE) }

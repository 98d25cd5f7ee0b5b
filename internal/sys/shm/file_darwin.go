package shm

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// newFile returns a temporary file of mode 0600 that is already unlinked. Unlike
// an object from shm_open, it has an inode by which Open can recognise it.
func newFile(bytes int64) (*os.File, error) {
	file, err := os.CreateTemp("", "shunter-")
	if err != nil {
		return nil, err
	}
	reserve := unix.Fstore_t{Flags: unix.F_ALLOCATEALL, Posmode: unix.F_PEOFPOSMODE, Length: bytes}
	err = errors.Join(os.Remove(file.Name()), unix.FcntlFstore(file.Fd(), unix.F_PREALLOCATE, &reserve), file.Truncate(bytes))
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

func isSegment(_ int, stat *unix.Stat_t) bool {
	return stat.Mode&unix.S_IFMT == unix.S_IFREG && stat.Nlink == 0
}

// commit has nothing to do, since newFile reserved the space.
func commit(*os.File, int64, []byte) error { return nil }

// adviseHuge has nothing to do, since macOS takes no such advice.
func adviseHuge([]byte) {}

package shm

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"

	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

func init() {
	roles["hold"] = hold
	roles["stranger"] = stranger
}

func TestSegmentIsCommittedAndCannotShrink(t *testing.T) {
	const bytes = commitBytes + 5000
	s := mustCreate(t, bytes)
	var stat unix.Stat_t
	must(t, unix.Fstat(int(s.File().Fd()), &stat))
	if stat.Blocks*512 < bytes {
		t.Errorf("only %d of %d bytes are committed", stat.Blocks*512, bytes)
	}
	if err := s.File().Truncate(0); !errors.Is(err, unix.EPERM) {
		t.Errorf("truncating gave %v", err)
	}
}

func procPath(s *Segment) string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), s.File().Fd()) }

// hold creates a segment, prints where its descriptor is, and waits to be killed.
func hold() error {
	s, err := Create(1 << 20)
	if err != nil {
		return err
	}
	fmt.Println(procPath(s))
	_, err = io.Copy(io.Discard, os.Stdin)
	return errors.Join(err, s.Close())
}

// The kernel frees a file without links along with its last descriptor, so it is
// enough that the segment has none while it lives on in the survivor.
func TestKilledOwnerLeavesNothingBehind(t *testing.T) {
	cmd := child(t, "hold")
	_, err := cmd.StdinPipe()
	must(t, err)
	out, err := cmd.StdoutPipe()
	must(t, err, cmd.Start())
	path, err := bufio.NewReader(out).ReadString('\n')
	must(t, err)
	file, err := os.OpenFile(strings.TrimSpace(path), os.O_RDWR, 0)
	must(t, err)
	s, err := Open(file, 1<<20)
	must(t, err, file.Close(), cmd.Process.Kill())
	_ = cmd.Wait()

	s.Bytes()[1<<20-1] = 1
	var stat unix.Stat_t
	must(t, unix.Fstat(int(s.File().Fd()), &stat), s.Close())
	if stat.Nlink != 0 {
		t.Errorf("the segment has %d names", stat.Nlink)
	}
	maps, err := os.ReadFile("/proc/self/maps")
	must(t, err)
	if strings.Contains(string(maps), "memfd:shunter") {
		t.Error("the segment is still mapped")
	}
}

// stranger succeeds if another user is refused the path in its argument.
func stranger() error {
	const nobody = 65534
	if err := errors.Join(syscall.Setgroups(nil), syscall.Setgid(nobody), syscall.Setuid(nobody)); err != nil {
		return err
	}
	if _, err := os.Open(os.Args[1]); !errors.Is(err, fs.ErrPermission) {
		return errors.Join(errors.New("another user was not refused"), err)
	}
	return nil
}

func TestOtherUsersCannotOpen(t *testing.T) {
	s := mustCreate(t, 4096)
	info, err := s.File().Stat()
	must(t, err)
	if mode := info.Mode().Perm(); mode != 0o600 {
		t.Errorf("the mode is %v", mode)
	}
	testenv.Need(t, os.Geteuid() == 0, "acting as another user takes root")
	must(t, child(t, "stranger", procPath(s)).Run())
}

func TestAvailable(t *testing.T) {
	const meminfo = "MemTotal: 100 kB\nMemAvailable:    50 kB\n"
	for name, c := range map[string]struct {
		files map[string]string
		want  int64
	}{
		"nothing": {nil, math.MaxInt64},
		"no limit": {map[string]string{
			"proc/meminfo": meminfo, "proc/self/cgroup": "0::/job\n", "sys/fs/cgroup/job/memory.max": "max\n",
		}, 50 << 10},
		"a parent's limit, with cached files": {map[string]string{
			"proc/meminfo": meminfo, "proc/self/cgroup": "0::/job/task\n",
			"sys/fs/cgroup/job/task/memory.max": "9000\n",
			"sys/fs/cgroup/job/memory.max":      "8000\n", "sys/fs/cgroup/job/memory.current": "5000\n",
			"sys/fs/cgroup/job/memory.stat": "shmem 900\ninactive_file 100\nactive_file 20\n",
		}, 3120},
		"version 1 in a container": {map[string]string{
			"proc/meminfo": meminfo, "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/a\n0::/\n",
			"sys/fs/cgroup/memory/memory.limit_in_bytes": "8000\n", "sys/fs/cgroup/memory/memory.usage_in_bytes": "5000\n",
			"sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 100\n",
		}, 3100},
		"over the limit": {map[string]string{
			"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "10\n", "sys/fs/cgroup/memory.current": "20\n",
		}, 0},
	} {
		root := fstest.MapFS{}
		for path, text := range c.files {
			root[path] = &fstest.MapFile{Data: []byte(text)}
		}
		if got := available(root); got != c.want {
			t.Errorf("%s: got %d, want %d", name, got, c.want)
		}
	}
	if got := Available(); got <= 0 || got == math.MaxInt64 {
		t.Errorf("this host has %d bytes available", got)
	}
}

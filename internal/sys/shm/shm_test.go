package shm

import (
	"errors"
	"math"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// roleVariable turns the test binary into a child that runs one of roles.
const roleVariable = "SHUNTER_TEST_SHM_ROLE"

var roles = map[string]func() error{"answer": answer}

func TestMain(m *testing.M) {
	role := roles[os.Getenv(roleVariable)]
	if role == nil {
		os.Exit(m.Run())
	}
	if err := role(); err != nil {
		os.Stderr.WriteString(err.Error() + "\n")
		os.Exit(1)
	}
}

func child(t *testing.T, role string, args ...string) *exec.Cmd {
	self, err := os.Executable()
	must(t, err)
	cmd := exec.CommandContext(t.Context(), self, args...)
	cmd.Env, cmd.Stderr = append(os.Environ(), roleVariable+"="+role), os.Stderr
	return cmd
}

func must(t testing.TB, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func mustCreate(t testing.TB, bytes int64) *Segment {
	t.Helper()
	s, err := Create(bytes)
	must(t, err)
	t.Cleanup(func() { must(t, s.Close()) })
	return s
}

func TestOneMappingServesEveryOpener(t *testing.T) {
	const bytes = 5000
	owner := mustCreate(t, bytes)
	if len(owner.Bytes()) != bytes || slices.Max(owner.Bytes()) != 0 || int(owner.Addr())%os.Getpagesize() != 0 {
		t.Fatalf("%d bytes at %#x are not a zeroed, aligned segment", len(owner.Bytes()), owner.Addr())
	}
	owner.Bytes()[99] = 7
	fd, err := unix.Dup(int(owner.File().Fd()))
	must(t, err)
	passed := os.NewFile(uintptr(fd), "passed")
	var opened []*Segment
	for i := range 1024 {
		s, err := Open([]*os.File{passed, owner.File()}[i%2], 100)
		must(t, err)
		if s.Addr() != owner.Addr() || s.File() != owner.File() || len(s.Bytes()) != 100 {
			t.Fatalf("opener %d has a mapping or a descriptor of its own", i)
		}
		opened = append(opened, s)
	}
	must(t, passed.Close(), owner.Close())
	for _, s := range opened {
		if s.Bytes()[99] != 7 {
			t.Fatal("the memory changed when another reference was closed")
		}
		must(t, s.Close(), s.Close())
	}
	if _, err := owner.File().Stat(); !errors.Is(err, os.ErrClosed) || len(mapped.byID)+len(mapped.byFile) != 0 {
		t.Errorf("the last Close left the descriptor or the mapping: %v", err)
	}
}

func TestBadArguments(t *testing.T) {
	s := mustCreate(t, 4096)
	plain, err := os.CreateTemp(t.TempDir(), "")
	must(t, err, plain.Truncate(4096))
	check := func(words string) func(*Segment, error) {
		return func(_ *Segment, err error) {
			t.Helper()
			if err == nil || !strings.Contains(err.Error(), words) {
				t.Errorf("got error %v, want one with %q", err, words)
			}
		}
	}
	check("must be positive")(Create(0))
	check("are available")(Create(math.MaxInt64))
	check("must be positive")(Open(s.File(), -1))
	check("only 4096 bytes")(Open(s.File(), 4097))
	check("invalid argument")(Open(nil, 1))
	check("not that of a segment")(Open(plain, 1))
	must(t, plain.Close())
	check("closed")(Open(plain, 1))
}

func TestPrivate(t *testing.T) {
	data, err := Private(3<<20 + 1)
	must(t, err)
	if len(data) != 3<<20+1 || slices.Max(data) != 0 || int(mem.Of(data))%os.Getpagesize() != 0 {
		t.Errorf("%d bytes at %#x are not zeroed and aligned", len(data), mem.Of(data))
	}
	data[len(data)-1] = 1
	must(t, Free(data))
	if Free(data) == nil {
		t.Error("a second Free succeeded")
	}
	data, err = Private(0)
	must(t, err, Free(data))
	if _, err := Private(-1); err == nil {
		t.Error("a negative size succeeded")
	}
}

const volleys = 100

// volley waits for the word to hold each of first, first+2, ... and adds one. Each
// sleep is so long that a lost Wake is an error.
func volley(s *Segment, first uint32) error {
	const patience = 20 * time.Second
	word := mem.At[uint32](s.Addr())
	for want := first; want < volleys; want += 2 {
		start := time.Now()
		for old := atomic.LoadUint32(word); old != want; old = atomic.LoadUint32(word) {
			if Wait(word, old, patience); time.Since(start) >= patience {
				return errors.New("no Wake came")
			}
		}
		atomic.AddUint32(word, 1)
		Wake(word)
	}
	return nil
}

func answer() error {
	s, err := Open(os.NewFile(3, "segment"), 4)
	if err != nil {
		return err
	}
	return volley(s, 1)
}

func TestWakeCrossesProcesses(t *testing.T) {
	s := mustCreate(t, 4)
	cmd := child(t, "answer")
	cmd.ExtraFiles = []*os.File{s.File()}
	must(t, cmd.Start())
	must(t, volley(s, 0), cmd.Wait())
}

func TestWaitEndsByItselfAndAllocatesNothing(t *testing.T) {
	word := mem.At[uint32](mustCreate(t, 4).Addr())
	allocations := testing.AllocsPerRun(20, func() {
		Wait(word, 0, time.Microsecond)
		Wait(word, 0, -1)
		Wait(word, 1, time.Hour)
		Wake(word)
	})
	if allocations != 0 {
		t.Errorf("%v allocations", allocations)
	}
}

func BenchmarkCreate(b *testing.B) {
	const bytes = 256 << 20
	b.SetBytes(bytes)
	for b.Loop() {
		s, err := Create(bytes)
		must(b, err)
		must(b, s.Close())
	}
}

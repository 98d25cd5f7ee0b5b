package doctor

import (
	"cmp"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/command/support/cli"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/engine/config"
	"github.com/shunter-ep/shunter/internal/sys/shm"
)

func (e *checker) checkSystem() {
	var system unix.Utsname
	_ = unix.Uname(&system)
	e.own.Host, _ = os.Hostname()
	e.own.Alike["Shunter's version"] = config.Version
	e.note("versions", fmt.Sprintf("Shunter %s, built with %s, on %s/%s %s with %s", config.Version, runtime.Version(),
		runtime.GOOS, runtime.GOARCH, unix.ByteSliceToString(system.Release[:]), cli.Count(runtime.NumCPU(), "core")))
}

// attribute returns a file of sysfs, or "" if there is none.
func (e *checker) attribute(path ...string) string {
	data, _ := os.ReadFile(filepath.Join(string(e.sysfs), filepath.Join(path...)))
	return strings.TrimSpace(string(data))
}

// checkWidth warns of a PCIe link that is narrower than its device allows. Its speed says nothing, since
// an idle device lowers it.
func (e *checker) checkWidth(check, name, busID string) {
	lanes := func(file string) int {
		n, _ := strconv.Atoi(e.attribute("bus/pci/devices", busID, file))
		return n
	}
	if now, most := lanes("current_link_width"), lanes("max_link_width"); 0 < now && now < most && most <= 32 {
		e.warn(check, fmt.Sprintf("%s at %s has %d of its %d PCIe lanes", name, busID, now, most), "Reseat the card, or move it to a wider slot.")
	}
}

// unlimited stands for every value from which a system means no limit.
const unlimited = math.MaxInt64

// limits are what the system allows this process.
type limits struct {
	lockedBytes, freeBytes, descriptors uint64
	// sharing is why a segment cannot be made, if it cannot.
	sharing error
}

func (e *checker) checkLimits(rdma bool) {
	soft := func(resource int) uint64 {
		limit := unix.Rlimit{Cur: unlimited}
		_ = unix.Getrlimit(resource, &limit)
		return limit.Cur
	}
	l := limits{lockedBytes: soft(unix.RLIMIT_MEMLOCK), descriptors: soft(unix.RLIMIT_NOFILE), freeBytes: uint64(shm.Available())}
	if status, _ := os.ReadFile("/proc/self/status"); mayLockAll(status) {
		l.lockedBytes = unlimited
	}
	segment, err := shm.Create(1 << 20)
	if err == nil {
		err = segment.Close()
	}
	l.sharing = err
	e.judgeLimits(l, rdma)
}

// mayLockAll reads from a process's status whether it has CAP_IPC_LOCK.
func mayLockAll(status []byte) bool {
	const ipcLock = 14
	match := regexp.MustCompile(`CapEff:\s*(\w+)`).FindSubmatch(status)
	if match == nil {
		return false
	}
	held, _ := strconv.ParseUint(string(match[1]), 16, 64)
	return held&(1<<ipcLock) != 0
}

func (e *checker) judgeLimits(l limits, rdma bool) {
	const fewDescriptors = 1024
	size := func(bytes uint64) string {
		if bytes >= unlimited {
			return "unlimited"
		}
		return cli.Size(float64(bytes))
	}
	kind := device.CPU
	if len(e.gpus) > 0 {
		kind = device.CUDA
	}
	heap := uint64(cmp.Or(e.settings.Heap, config.DefaultHeap(kind)))
	if rdma && l.lockedBytes < heap {
		e.warn("limits", fmt.Sprintf("locked memory is limited to %s, but RDMA registers most of a heap of %s", size(l.lockedBytes), size(heap)),
			"Run ulimit -l unlimited. Give Docker --ulimit memlock=-1, a pod the capability IPC_LOCK, and slurmd LimitMEMLOCK=infinity.")
	} else {
		e.note("limits", "locked memory: "+size(l.lockedBytes))
	}
	switch {
	case l.sharing != nil:
		e.warn("limits", "shared memory cannot be made: "+l.sharing.Error(),
			"Run ulimit -f unlimited. On Linux, allow memfd_create in the container; on macOS, make room in TMPDIR.")
	case kind == device.CPU && l.freeBytes < heap:
		e.warn("limits", fmt.Sprintf("%s of memory is free, but each rank's heap takes %s", size(l.freeBytes), size(heap)),
			"Raise the container's or the job's memory limit, or lower SHUNTER_HEAP.")
	default:
		e.note("limits", "shared memory works, and does not depend on the size of /dev/shm")
	}
	if l.descriptors < fewDescriptors {
		e.warn("limits", fmt.Sprintf("a process may open only %d files", l.descriptors), "Run ulimit -n 65536; a large job over TCP needs two for each link.")
	}
}

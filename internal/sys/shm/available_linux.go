package shm

import (
	"io/fs"
	"math"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
)

// Available returns how many bytes of memory can still be allocated without
// swapping: the least of MemAvailable and the room under each cgroup limit. It
// returns math.MaxInt64 if the system does not say.
func Available() int64 { return available(os.DirFS("/")) }

// cgroupFiles says where one version of cgroups keeps its figures.
type cgroupFiles struct {
	mount, limit, usage string
	statPrefix          string
}

var (
	cgroupV1 = cgroupFiles{"sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"}
	cgroupV2 = cgroupFiles{"sys/fs/cgroup", "memory.max", "memory.current", ""}
)

func available(root fs.FS) int64 {
	free := int64(math.MaxInt64)
	if kib, ok := field(read(root, "proc/meminfo"), "MemAvailable:"); ok {
		free = kib << 10
	}
	for line := range strings.Lines(read(root, "proc/self/cgroup")) {
		parts := strings.SplitN(strings.TrimSpace(line), ":", 3)
		switch {
		case len(parts) != 3:
		case parts[1] == "":
			free = min(free, cgroupV2.room(root, parts[2]))
		case slices.Contains(strings.Split(parts[1], ","), "memory"):
			free = min(free, cgroupV1.room(root, parts[2]))
		}
	}
	return max(free, 0)
}

// room returns the least room in group and its ancestors. A container may see
// its own group at the mount's root, where the walk ends.
func (c cgroupFiles) room(root fs.FS, group string) int64 {
	const unlimited = 1 << 62 // Version 1 writes no limit as a number above this.
	free := int64(math.MaxInt64)
	for group = path.Clean("/" + group); ; group = path.Dir(group) {
		dir := path.Join(c.mount, group)
		if limit, ok := number(read(root, path.Join(dir, c.limit))); ok && limit < unlimited {
			used, _ := number(read(root, path.Join(dir, c.usage)))
			// Cached files count as used, but the kernel gives them up on demand.
			stat := read(root, path.Join(dir, "memory.stat"))
			active, _ := field(stat, c.statPrefix+"active_file")
			inactive, _ := field(stat, c.statPrefix+"inactive_file")
			free = min(free, limit-max(used-active-inactive, 0))
		}
		if group == "/" {
			return free
		}
	}
}

// read returns the text of a file, or nothing if it cannot be read.
func read(root fs.FS, name string) string {
	text, _ := fs.ReadFile(root, name)
	return string(text)
}

func number(text string) (int64, bool) {
	n, err := strconv.ParseInt(strings.TrimSpace(text), 10, 64)
	return n, err == nil
}

// field returns the number on the line of text that starts with the word name.
func field(text, name string) (int64, bool) {
	for line := range strings.Lines(text) {
		if words := strings.Fields(line); len(words) >= 2 && words[0] == name {
			return number(words[1])
		}
	}
	return 0, false
}

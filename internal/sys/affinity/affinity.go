// Package affinity keeps a goroutine on some of the cores that its process may use. Linux
// takes new memory from the NUMA node of the core that first touches it, so this also
// places the memory that the goroutine allocates.
package affinity

import (
	"strconv"
	"strings"
)

// mostCores bounds a core's number in a list.
const mostCores = 1 << 16

// ParseList reads a list of cores as sysfs prints it, such as "0-3,8". It returns nil if
// the list is empty or malformed.
func ParseList(list string) (cores []int) {
	for item := range strings.SplitSeq(list, ",") {
		from, to, isRange := strings.Cut(item, "-")
		if !isRange {
			to = from
		}
		first, errFirst := strconv.Atoi(from)
		last, errLast := strconv.Atoi(to)
		if errFirst != nil || errLast != nil || last >= mostCores {
			return nil
		}
		for core := first; core <= last; core++ {
			cores = append(cores, core)
		}
	}
	return cores
}

package netif

import (
	"slices"
	"strings"
)

// variables lists the settings that name interfaces, the strongest first. Gloo
// takes whole names, where the others take prefixes.
var variables = []struct {
	name  string
	exact bool
}{
	{"NCCL_SOCKET_IFNAME", false},
	{"NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", false},
	{"GLOO_SOCKET_IFNAME", true},
}

// filter is a list of interface names in NCCL's syntax: prefixes separated by
// commas, after an optional ^ to exclude them and an optional = to take them as
// whole names.
type filter struct {
	exclude, exact bool
	names          []string
}

func parseFilter(value string, exact bool) filter {
	var f filter
	value, f.exclude = strings.CutPrefix(value, "^")
	value, f.exact = strings.CutPrefix(value, "=")
	f.exact = f.exact || exact
	for name := range strings.SplitSeq(value, ",") {
		if name = strings.TrimSpace(name); name != "" {
			f.names = append(f.names, name)
		}
	}
	return f
}

// index returns the position of the first name that matches i, or -1.
func (f filter) index(i Interface) int {
	return slices.IndexFunc(f.names, func(name string) bool {
		return i.Name == name || !f.exact && strings.HasPrefix(i.Name, name)
	})
}

// apply returns the interfaces that pass, in the order of the filter's names.
func (f filter) apply(up []Interface) []Interface {
	var found []Interface
	for _, i := range up {
		if (f.index(i) >= 0) != f.exclude {
			found = append(found, i)
		}
	}
	slices.SortStableFunc(found, func(a, b Interface) int { return f.index(a) - f.index(b) })
	return found
}

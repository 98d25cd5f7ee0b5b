package nic

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// Settings holds NCCL's and NVSHMEM's variables for RDMA. Where both of a pair
// are set, NCCL's counts.
type Settings struct {
	// Disabled is the assignment that turns InfiniBand and RoCE off, or empty.
	Disabled string
	// These are attributes of every queue pair.
	TrafficClass, ServiceLevel, Timeout, RetryCount, PKeyIndex int
	// NoECE keeps the two ends of a queue pair from negotiating a vendor's features, which
	// is called enhanced connection establishment.
	NoECE bool
	// These turn off a way of registering memory.
	NoDmabuf, NoRelaxedOrdering, NoDataDirect bool

	// These take their defaults from the kind of port.
	queuePairs, adaptiveRouting, adaptiveThreshold number

	gdr    gdrLimit
	filter filter
	// byLocalRank says that the filter's entries, each repeated by its count,
	// are dealt to the host's ranks in turn.
	byLocalRank           bool
	gidIndex, roceVersion number
	flidIndex             int
	ipv6                  bool
	addrRange             netip.Prefix
	// gidDemands lists the assignments that narrow the search for a GID.
	gidDemands []string
}

// number is a setting, and the assignment it came from unless it is a default.
type number struct {
	value  int
	source string
}

// environment reads variables and collects their faults.
type environment struct {
	getenv func(string) string
	err    error
}

// first returns the value of the first of names that is set, and its assignment.
func (e *environment) first(names ...string) (value, source string) {
	for _, name := range names {
		if value := strings.TrimSpace(e.getenv(name)); value != "" {
			return value, name + "=" + value
		}
	}
	return "", ""
}

func (e *environment) reject(source, want string) {
	e.err = errors.Join(e.err, fmt.Errorf("%s cannot be honoured: want %s", source, want))
}

// number reads an integer. As in NCCL, -1 asks for the default.
func (e *environment) number(fallback, low, high int, names ...string) number {
	text, source := e.first(names...)
	value, err := strconv.ParseInt(text, 0, 32)
	switch {
	case text == "" || value == -1:
		return number{value: fallback}
	case err != nil || int(value) < low || int(value) > high:
		e.reject(source, fmt.Sprintf("a whole number from %d to %d", low, high))
	}
	return number{int(value), source}
}

// off reports whether a switch that is on by default has been set to 0.
func (e *environment) off(name string) bool { return e.number(1, 0, math.MaxInt32, name).value == 0 }

// flag returns the assignment that turns a switch on, or "".
func (e *environment) flag(name string) string {
	text, source := e.first(name)
	on, err := strconv.ParseBool(text)
	if text != "" && err != nil {
		e.reject(source, "0 or 1")
	}
	if !on {
		return ""
	}
	return source
}

// ReadSettings reads the variables, and names every one that is malformed.
func ReadSettings(getenv func(string) string) (Settings, error) {
	e := &environment{getenv: getenv}
	s := Settings{
		Disabled:     e.flag("NCCL_IB_DISABLE"),
		TrafficClass: e.number(0, 0, 255, "NCCL_IB_TC", "NVSHMEM_IB_TRAFFIC_CLASS").value,
		ServiceLevel: e.number(0, 0, 15, "NCCL_IB_SL", "NVSHMEM_IB_SL").value,
		Timeout:      e.number(20, 0, 31, "NCCL_IB_TIMEOUT", "NVSHMEM_IB_TIMEOUT").value,
		PKeyIndex:    e.number(0, 0, 65535, "NCCL_IB_PKEY", "NVSHMEM_IB_PKEY_INDEX").value,
		// The field has three bits. Job scripts often hold larger counts, and mean
		// as many as possible.
		RetryCount:  min(7, e.number(7, 0, 255, "NCCL_IB_RETRY_CNT", "NVSHMEM_IB_RETRY_CNT").value),
		gidIndex:    e.number(0, 0, maxGIDs-1, "NCCL_IB_GID_INDEX", "NVSHMEM_IB_GID_INDEX"),
		roceVersion: e.number(2, 1, 2, "NCCL_IB_ROCE_VERSION_NUM", "NVSHMEM_IB_ROCE_VERSION_NUM"),
		flidIndex:   e.number(1, 0, maxGIDs-1, "NCCL_IB_ROUTABLE_FLID_GID_INDEX").value,

		NoECE:             e.off("NCCL_IB_ECE_ENABLE"),
		NoDmabuf:          e.off("NCCL_DMABUF_ENABLE"),
		NoRelaxedOrdering: e.off("NCCL_IB_PCI_RELAXED_ORDERING"),
		NoDataDirect:      e.off("NCCL_IB_DATA_DIRECT"),

		queuePairs:        e.number(0, 1, 128, "NCCL_IB_QPS_PER_CONNECTION"),
		adaptiveRouting:   e.number(-2, -2, math.MaxInt32, "NCCL_IB_ADAPTIVE_ROUTING"),
		adaptiveThreshold: e.number(-2, -2, math.MaxInt32, "NCCL_IB_AR_THRESHOLD"),
	}
	s.readGDRLevel(e)
	s.readAddress(e)
	s.readFilter(e)
	return s, e.err
}

const (
	// roceQueuePairs spread a rail over both ports of a bond, and over several of the
	// paths among which the switches choose by a hash of the queue pair.
	roceQueuePairs = 4
	// mostQueuePairs bounds the NIC's state for a rank that has many peers.
	mostQueuePairs = 16
	// adaptiveBytes is NCCL's default for NCCL_IB_AR_THRESHOLD.
	adaptiveBytes = 8192
)

// QueuePairs returns how many queue pairs each rail of a port has.
func (s Settings) QueuePairs(p Port) int {
	switch {
	case s.queuePairs.source != "":
		return min(s.queuePairs.value, mostQueuePairs)
	case p.Kind == RoCE:
		return roceQueuePairs
	}
	return 1
}

// AdaptiveAbove returns the size in bytes above which a port's writes must be posted so
// that the switches can route them adaptively. By default only InfiniBand's are.
func (s Settings) AdaptiveAbove(p Port) int64 {
	on := p.Kind == InfiniBand
	if s.adaptiveRouting.source != "" && s.adaptiveRouting.value >= 0 {
		on = s.adaptiveRouting.value != 0
	}
	switch {
	case !on:
		return math.MaxInt64
	case s.adaptiveThreshold.source != "" && s.adaptiveThreshold.value >= 0:
		return int64(s.adaptiveThreshold.value)
	}
	return adaptiveBytes
}

func (s *Settings) readAddress(e *environment) {
	family, familySource := e.first("NCCL_IB_ADDR_FAMILY", "NVSHMEM_IB_ADDR_FAMILY")
	if s.ipv6 = family == "AF_INET6"; !s.ipv6 && family != "" && family != "AF_INET" {
		e.reject(familySource, "AF_INET or AF_INET6")
	}
	prefix, rangeSource := e.first("NCCL_IB_ADDR_RANGE", "NVSHMEM_IB_ADDR_RANGE")
	if prefix != "" {
		var err error
		if s.addrRange, err = netip.ParsePrefix(prefix); err != nil || s.addrRange.Addr().Is6() != s.ipv6 {
			e.reject(rangeSource, "a range such as 10.0.0.0/8, in the family of NCCL_IB_ADDR_FAMILY")
		}
	}
	s.gidDemands = slices.DeleteFunc([]string{familySource, rangeSource, s.roceVersion.source}, func(s string) bool { return s == "" })
}

// filter is a list of ports: entries of the form name[:port], separated by commas,
// after an optional ^ to exclude them and an optional = to take the names as whole
// names rather than prefixes. The zero value allows every port.
type filter struct {
	source         string
	exclude, exact bool
	entries        []entry
}

type entry struct {
	text, name  string
	port, count int // A port of 0 stands for any.
}

func (s *Settings) readFilter(e *environment) {
	value, source := e.first("NCCL_IB_HCA", "NVSHMEM_HCA_LIST")
	if value == "" && e.flag("NVSHMEM_ENABLE_NIC_PE_MAPPING") != "" {
		value, source = e.first("NVSHMEM_HCA_PE_MAPPING")
		s.byLocalRank = value != ""
	}
	if value == "" {
		return
	}
	f := filter{source: source}
	value, f.exclude = strings.CutPrefix(value, "^")
	value, f.exact = strings.CutPrefix(value, "=")
	f.exact = f.exact || strings.HasPrefix(source, "NVSHMEM")
	valid := !s.byLocalRank || !f.exclude
	for text := range strings.SplitSeq(value, ",") {
		if text = strings.TrimSpace(text); text != "" {
			item, ok := parseEntry(text, s.byLocalRank)
			f.entries, valid = append(f.entries, item), valid && ok
		}
	}
	switch {
	case valid && len(f.entries) > 0:
		s.filter = f
	case s.byLocalRank:
		e.reject(source, "a list of name:port:count, such as mlx5_0:1:2,mlx5_1:1:2")
	default:
		e.reject(source, "a list such as mlx5_0,mlx5_1:1, after an optional ^ and an optional =")
	}
}

// parseEntry reads NVSHMEM's name:port:count if counted is set, and otherwise NCCL's
// name:port:rail:plane, of which all but the name may be empty or missing. NCCL uses
// the rail and the plane to pair ports, which Shunter does by their PCI addresses.
func parseEntry(text string, counted bool) (entry, bool) {
	fields := strings.Split(text, ":")
	e := entry{text: text, name: fields[0]}
	if e.name == "" || strings.ContainsAny(e.name, "^=") || counted && len(fields) != 3 || len(fields) > 4 {
		return e, false
	}
	var numbers [3]int
	for i, field := range fields[1:] {
		if !counted && (field == "" || field == "-1") {
			continue
		}
		n, err := strconv.ParseUint(field, 10, 8)
		if err != nil || n == 0 && (i == 0 || counted) {
			return e, false
		}
		numbers[i] = int(n)
	}
	if e.port = numbers[0]; counted {
		e.count = numbers[1]
	}
	return e, true
}

// namesExactly reports whether the filter asks for a port by its device's whole name.
func (f filter) namesExactly(p Port) bool {
	return f.names() && slices.ContainsFunc(f.entries, func(e entry) bool { return e.name == p.Device && f.matches(e, p) })
}

// names reports whether the filter asks for ports by name.
func (f filter) names() bool { return len(f.entries) > 0 && !f.exclude }

func (f filter) matches(e entry, p Port) bool {
	return (p.Device == e.name || !f.exact && strings.HasPrefix(p.Device, e.name)) && (e.port == 0 || e.port == p.Number)
}

func (f filter) allows(p Port) bool {
	return slices.ContainsFunc(f.entries, func(e entry) bool { return f.matches(e, p) }) == f.names()
}

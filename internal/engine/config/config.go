// Package config reads and checks the settings of a rank, from the fields that its caller
// has set and from SHUNTER_ variables.
package config

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/choose"
	"github.com/shunter-ep/shunter/internal/observe/metrics"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/ncclenv"
)

// Version is Shunter's version. All ranks of a group must have the same.
const Version = "0.2.0"

// Auto leaves the choice of a device or a transport to set-up.
const Auto = "auto"

// Always and Never are the other values of Settings.Overlap.
const (
	Always = "always"
	Never  = "never"
)

// Off is the Settings.Trace that writes nothing, and the Settings.Metrics that serves none.
const Off = "off"

// Host is the Settings.PeerPath that keeps the slots in pinned host memory.
const Host = "host"

// DefaultTimeout bounds a wait for another rank unless the settings give a timeout.
const DefaultTimeout = 300 * time.Second

const (
	defaultCPUHeap = 64 << 20
	defaultGPUHeap = 1 << 30
	// Frameworks size their budgets for GPUs, but a CPU's small waves gain nothing from gigabytes.
	maxSuggestedCPUHeap = 256 << 20
)

var (
	gpuKernels = []string{"hopper", "ampere"}
	cpuKernels = []string{"avx512", "avx2", "portable"}
)

// Settings describe one rank of a group. A field that is left zero is read from
// its SHUNTER_ variable, if it has one, and otherwise takes its default.
type Settings struct {
	// Rank and Size come from the launcher if Size is 0. Without one, the group
	// has one rank.
	Rank, Size int
	// Addr and Secret, or else AllGather, bring the ranks together.
	Addr, Secret string
	AllGather    func(ctx context.Context, mine []byte) ([][]byte, error)
	// Invitation makes the rank take a lost one's place in a running group instead.
	Invitation string
	// Shrink lets calls without sums per rank go on without ranks that are lost.
	Shrink bool
	// SingleRounding has a combine with late weights round only its result, and no node's sum.
	SingleRounding bool
	// Forwards says that the caller will make other combines without sums per node.
	Forwards bool

	Device, Kernels, Transport string
	// Overlap says when a call packs or sums some rows while others are on the link.
	Overlap string
	// GPU is the number of the GPU to use. If it is nil, the ranks of a host
	// take the GPUs in turn.
	GPU *int
	// PeerPath is Auto or Host.
	PeerPath string
	// Heap is the budget in bytes. RaiseHeap lifts one that is below the minimum
	// instead of refusing it.
	Heap      int64
	RaiseHeap bool
	Timeout   time.Duration
	// SetUpTimeout, if it is longer, takes Timeout's place for all but rounds.
	SetUpTimeout time.Duration
	// RanksPerNode or NodeSizes split hosts into nodes.
	RanksPerNode int
	NodeSizes    []int
	// Rails limits the ports in use, and SMs the multiprocessors.
	Rails, SMs int
	Log        *slog.Logger
	// Trace is the directory for the trace of a failure, and Metrics the address to
	// serve them at. Either may be Off.
	Trace, Metrics string

	// Getenv stands in for os.Getenv. Resolve adds the variables of NCCL's files to it.
	Getenv func(string) string
	// InTurn says that the ranks of this process never run at the same time. Each is then
	// scheduled as if it had a GPU of its own.
	InTurn bool
	// Mirror, in a group of one rank on a GPU, has that rank stand for many.
	Mirror *Mirror
	// FirstRound lets a group start near the point where rounds wrap.
	FirstRound layout.Round
	// HeartbeatInterval lets a test run far more processes than it has cores. They would otherwise
	// take each other for frozen.
	HeartbeatInterval time.Duration
	// WrapEndpoint puts faults between a rank and the network.
	WrapEndpoint func(rank int, inner transport.Endpoint) transport.Endpoint
}

// Mirror describes the group that one rank of a benchmark stands for.
type Mirror struct {
	Nodes, NodeSize int
	// Connect returns an endpoint on which a write to the node n places ahead arrives from the node n places behind.
	Connect func(gpu device.Device, regions []transport.Region) (transport.Endpoint, error)
}

// ParseBytes reads a size such as 268435456 or 256MiB.
func ParseBytes(text string) (int64, error) {
	// The parser would drop a decimal comma without a word.
	bytes, err := humanize.ParseBytes(text)
	if err != nil || bytes == 0 || bytes > math.MaxInt64 || strings.Contains(text, ",") {
		return 0, fmt.Errorf("%q is not a size such as 268435456 or 256MiB", text)
	}
	return int64(bytes), nil
}

func parseSwitch(text string) (bool, error) {
	on, err := strconv.ParseBool(text)
	if err != nil {
		return false, fmt.Errorf("%q is neither 0 nor 1", text)
	}
	return on, nil
}

// Forwarding reports whether the relays of many combines will not sum.
func (s *Settings) Forwarding() bool { return s.Shrink || s.SingleRounding || s.Forwards }

func parseTimeout(text string) (time.Duration, error) {
	timeout, err := time.ParseDuration(text)
	if err != nil {
		timeout, err = time.ParseDuration(text + "s")
	}
	if err != nil || timeout <= 0 {
		return 0, fmt.Errorf("%q is not a time such as 90s or 90", text)
	}
	return timeout, nil
}

func parseCount(text string) (int, error) {
	n, err := strconv.Atoi(text)
	if err != nil || n <= 0 {
		return 0, fmt.Errorf("%q is not a whole number above 0", text)
	}
	return n, nil
}

// fromVariable fills a zero field from a variable, if that is set.
func fromVariable[T comparable](s *Settings, name string, field *T, parse func(string) (T, error)) error {
	var zero T
	text := strings.TrimSpace(s.Getenv(name))
	if *field != zero || text == "" {
		return nil
	}
	var err error
	if *field, err = parse(text); err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}

// Resolve fills in the variables and the defaults, and checks the result. Join
// does so itself; a caller may do it earlier, to learn what is asked for.
func (s *Settings) Resolve() error {
	if s.Getenv == nil {
		s.Getenv = os.Getenv
	}
	s.Getenv = ncclenv.Getenv(s.Getenv)
	if s.Log == nil {
		s.Log = slog.Default()
	}
	s.Addr = cmp.Or(s.Addr, s.Getenv("SHUNTER_ADDR"))
	s.Invitation = cmp.Or(s.Invitation, s.Getenv("SHUNTER_INVITATION"))
	s.Secret = cmp.Or(s.Secret, s.Getenv("SHUNTER_SECRET"))
	err := cmp.Or(
		s.oneOf("SHUNTER_DEVICE", &s.Device, Auto, device.CPU, device.CUDA),
		s.oneOf("SHUNTER_KERNELS", &s.Kernels, slices.Concat([]string{Auto}, gpuKernels, cpuKernels)...),
		s.oneOf("SHUNTER_TRANSPORT", &s.Transport, Auto, choose.Verbs, choose.Fabric, choose.TCP),
		s.oneOf("SHUNTER_PEER_PATH", &s.PeerPath, Auto, Host),
		s.oneOf("SHUNTER_OVERLAP", &s.Overlap, Auto, Always, Never),
		fromVariable(s, "SHUNTER_HEAP", &s.Heap, ParseBytes),
		fromVariable(s, "SHUNTER_TIMEOUT", &s.Timeout, parseTimeout),
		fromVariable(s, "SHUNTER_RAILS", &s.Rails, parseCount),
		fromVariable(s, "SHUNTER_SINGLE_ROUNDING", &s.SingleRounding, parseSwitch),
		fromVariable(s, "SHUNTER_SMS", &s.SMs, parseCount),
		s.resolveRecording(),
	)
	if err == nil && s.NodeSizes == nil {
		err = fromVariable(s, "SHUNTER_RANKS_PER_NODE", &s.RanksPerNode, parseCount)
	}
	if err != nil {
		return err
	}
	s.Timeout = cmp.Or(s.Timeout, DefaultTimeout)
	if s.Heap < 0 || s.Timeout < 0 || s.RanksPerNode < 0 || s.Rails < 0 || s.SMs < 0 {
		return fmt.Errorf("no setting may be negative: heap %d, timeout %v, ranks per node %d, rails %d, SMs %d",
			s.Heap, s.Timeout, s.RanksPerNode, s.Rails, s.SMs)
	}
	if s.Kernels == Auto {
		return nil
	}
	kind := device.CPU
	if slices.Contains(gpuKernels, s.Kernels) {
		kind = device.CUDA
	}
	if s.Device != Auto && s.Device != kind {
		return fmt.Errorf("the %s kernels run on the device %s, not on %s: change SHUNTER_KERNELS or SHUNTER_DEVICE", s.Kernels, kind, s.Device)
	}
	s.Device = kind
	return nil
}

// oneOf fills a field from its variable, or else with the first of the values.
func (s *Settings) oneOf(name string, field *string, values ...string) error {
	text := cmp.Or(*field, strings.TrimSpace(s.Getenv(name)), values[0])
	if *field = strings.ToLower(text); !slices.Contains(values, *field) {
		return fmt.Errorf("%s is %q, but must be one of %s", name, text, strings.Join(values, ", "))
	}
	return nil
}

// common returns the settings that must be the same on all ranks.
func (s *Settings) common() map[string]string {
	return map[string]string{
		"version":                           Version,
		"SHUNTER_TRANSPORT":                 s.Transport,
		"SHUNTER_PEER_PATH":                 s.PeerPath,
		"SHUNTER_OVERLAP":                   s.Overlap,
		"SHUNTER_SINGLE_ROUNDING":           fmt.Sprint(s.SingleRounding),
		"whether combines sum at each node": fmt.Sprint(!s.Forwards),
		"enable_shrink":                     fmt.Sprint(s.Shrink),
		"the first round":                   fmt.Sprint(s.FirstRound),
	}
}

// resolveRecording is the part of Resolve for traces and metrics.
func (s *Settings) resolveRecording() error {
	s.Trace = cmp.Or(s.Trace, s.Getenv("SHUNTER_TRACE"))
	if s.Metrics = cmp.Or(s.Metrics, strings.TrimSpace(s.Getenv("SHUNTER_METRICS")), Off); s.Metrics != Off {
		if _, err := metrics.ParseAddress(s.Metrics); err != nil {
			return fmt.Errorf("SHUNTER_METRICS: %w", err)
		}
	}
	return nil
}

// DefaultHeap returns the budget of a rank that sets none, on that kind of device.
func DefaultHeap(kind string) int64 {
	if kind == device.CPU {
		return defaultCPUHeap
	}
	return defaultGPUHeap
}

// SuggestHeap gives resolved settings the budget that a framework has asked for, unless
// SHUNTER_HEAP has set one.
func (s *Settings) SuggestHeap(bytes int64) {
	if s.Device == device.CPU {
		bytes = min(bytes, maxSuggestedCPUHeap)
	}
	s.Heap = cmp.Or(s.Heap, bytes)
}

// Cluster returns the settings of the control plane.
func (s *Settings) Cluster() (cluster.Config, error) {
	if s.Size < 1 || s.Size > layout.MaxRanks {
		return cluster.Config{}, fmt.Errorf("the number of ranks is %d, but must be from 1 to %d", s.Size, layout.MaxRanks)
	}
	return cluster.Config{
		Rank: s.Rank, Size: s.Size, Addr: s.Addr, Secret: s.Secret, AllGather: s.AllGather, Invitation: s.Invitation,
		Timeout: s.CollectiveTimeout(), RanksPerNode: s.RanksPerNode, NodeSizes: s.NodeSizes,
		Settings: s.common(), Getenv: s.Getenv, HeartbeatInterval: s.HeartbeatInterval,
	}, nil
}

// CollectiveTimeout bounds set-up, a recovery and every other collective call that is not a round.
func (s *Settings) CollectiveTimeout() time.Duration { return max(s.Timeout, s.SetUpTimeout) }

package launch

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/layout"
)

// Flags say which ranks to start. A zero field takes its SHUNTER_ variable or
// its default.
type Flags struct {
	RanksPerNode int
	// Nodes is a count, or sizes such as 3,1.
	Nodes                   string
	Processes               bool
	Device, Transport, Heap string
	Rails, SMs              int
	// Trace is the directory into which each rank writes its flight recorder.
	Trace string
}

// Register adds the flags to a command.
func (f *Flags) Register(set *pflag.FlagSet) {
	set.Var(Positive(&f.RanksPerNode), "ranks-per-node", "ranks on each node (default 8 on a GPU, else one per core from 2 to 8)")
	set.StringVar(&f.Nodes, "nodes", "", "a `count` of nodes, or their sizes such as 3,1 (default 1)")
	set.BoolVar(&f.Processes, "processes", false, "run a process per rank, not a goroutine")
	set.StringVar(&f.Device, "device", "", "`auto|cpu|cuda` (default SHUNTER_DEVICE, else a GPU if there is one)")
	set.StringVar(&f.Transport, "transport", "", "`auto|verbs|fabric|tcp` between nodes (default SHUNTER_TRANSPORT, else auto)")
	set.StringVar(&f.Heap, "heap", "", "`bytes` of heap per rank, such as 256MiB (default SHUNTER_HEAP, else by device)")
	set.Var(Positive(&f.Rails), "rails", "the most network ports that a rank uses (default all)")
	set.Var(Positive(&f.SMs), "sms", "multiprocessors per rank on a GPU (default 16 in bulk, all in decode)")
}

// positive is a flag whose zero value means that it was not given.
type positive int

// Positive returns a flag that takes a whole number above 0.
func Positive(n *int) pflag.Value { return (*positive)(n) }

func (p *positive) String() string { return strconv.Itoa(int(*p)) }
func (p *positive) Type() string   { return "N" }

func (p *positive) Set(text string) error {
	n, err := strconv.Atoi(text)
	if err != nil || n < 1 {
		return fmt.Errorf("%q is not a whole number above 0", text)
	}
	*p = positive(n)
	return nil
}

// OneOf returns an error unless a flag is empty or has one of the values.
func OneOf(flag, value string, values ...string) error {
	if value == "" || slices.Contains(values, value) {
		return nil
	}
	return fmt.Errorf("--%s is %q, but must be one of %s", flag, value, strings.Join(values, ", "))
}

func (f *Flags) settings(log io.Writer) (engine.Settings, error) {
	s := engine.Settings{
		Device: strings.ToLower(f.Device), Transport: strings.ToLower(f.Transport),
		RanksPerNode: f.RanksPerNode, Rails: f.Rails, SMs: f.SMs, Log: logger(log),
	}
	err := cmp.Or(
		OneOf("device", s.Device, "auto", "cpu", "cuda"),
		OneOf("transport", s.Transport, "auto", "verbs", "fabric", "tcp"))
	if err != nil {
		return s, err
	}
	if s.Trace, err = f.traceDirectory(); err != nil {
		return s, err
	}
	if f.Heap != "" {
		if s.Heap, err = engine.ParseBytes(f.Heap); err != nil {
			return s, fmt.Errorf("--heap: %w", err)
		}
	}
	return s, s.Resolve()
}

// nodeSizes returns the ranks of each node. If perNode is 0 and the flags give
// no sizes, usual gives the size for that many nodes.
func (f *Flags) nodeSizes(perNode int, usual func(nodes int) int) ([]int, error) {
	var sizes []int
	for field := range strings.SplitSeq(cmp.Or(f.Nodes, "1"), ",") {
		n, err := strconv.Atoi(strings.TrimSpace(field))
		if err != nil || n < 1 {
			return nil, fmt.Errorf("--nodes is %q, but must be a count such as 2, or sizes such as 3,1", f.Nodes)
		}
		if n > layout.MaxRanks {
			return nil, fmt.Errorf("--nodes has %d, but the limit is %d ranks", n, layout.MaxRanks)
		}
		sizes = append(sizes, n)
	}
	switch {
	case perNode > layout.MaxRanks:
		return nil, fmt.Errorf("a node has %d ranks, but the limit is %d", perNode, layout.MaxRanks)
	case len(sizes) == 1:
		sizes = slices.Repeat([]int{cmp.Or(perNode, usual(sizes[0]))}, sizes[0])
	case f.RanksPerNode != 0:
		return nil, fmt.Errorf("--nodes %s gives each node's size; leave out --ranks-per-node", f.Nodes)
	}
	if total(sizes) > layout.MaxRanks {
		return nil, fmt.Errorf("%d nodes have %d ranks, but the limit is %d", len(sizes), total(sizes), layout.MaxRanks)
	}
	return sizes, nil
}

package spawn

import (
	"fmt"
	"io"
	"log/slog"

	"github.com/spf13/pflag"

	"github.com/shunter-ep/shunter/internal/command/support/cli"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/engine/config"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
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
	set.Var(cli.Number(&f.RanksPerNode, 1, layout.MaxRanks), "ranks-per-node", "ranks on each node (default 8 on a GPU, else one per core from 2 to 8)")
	set.StringVar(&f.Nodes, "nodes", "", "a `count` of nodes, or their sizes such as 3,1 (default 1)")
	set.BoolVar(&f.Processes, "processes", false, "run a process per rank, not a goroutine")
	set.Var(cli.Choice(&f.Device, "auto", "cpu", "cuda"), "device", "auto, cpu or cuda (default SHUNTER_DEVICE, else a GPU if there is one)")
	set.Var(cli.Choice(&f.Transport, "auto", "verbs", "fabric", "tcp"), "transport", "auto, verbs, fabric or tcp between nodes (default SHUNTER_TRANSPORT, else auto)")
	set.StringVar(&f.Heap, "heap", "", "`bytes` of heap per rank, such as 256MiB (default SHUNTER_HEAP, else by device)")
	set.Var(cli.Number(&f.Rails, 1, cli.NoLimit), "rails", "the most network ports that a rank uses (default SHUNTER_RAILS, else its share of them, or 1 over TCP)")
	set.Var(cli.Number(&f.SMs, 1, cli.NoLimit), "sms", "the most multiprocessors that a rank uses on a GPU (default SHUNTER_SMS, else chosen for each step)")
	set.Var(cli.Path(&f.Trace), "trace", "write each rank's latest rounds into this `directory`, for shunter report")
}

func (f *Flags) settings(log io.Writer) (s engine.Settings, err error) {
	s = engine.Settings{Device: f.Device, Transport: f.Transport, RanksPerNode: f.RanksPerNode, Rails: f.Rails, SMs: f.SMs, Log: logger(log)}
	if s.Trace, err = f.traceDirectory(); err != nil {
		return s, err
	}
	if f.Heap != "" {
		if s.Heap, err = config.ParseBytes(f.Heap); err != nil {
			return s, fmt.Errorf("--heap: %w", err)
		}
	}
	return s, s.Resolve()
}

// logger prints what set-up announces, without the time of day.
func logger(w io.Writer) *slog.Logger {
	return slog.New(slog.NewTextHandler(w, &slog.HandlerOptions{ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
		if a.Key == slog.TimeKey {
			return slog.Attr{}
		}
		return a
	}}))
}

package bench

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/dustin/go-humanize"

	"github.com/shunter-ep/shunter/internal/command/support/cli"
)

func (r *report) print(out output) error {
	if out.json {
		return json.NewEncoder(out.stdout).Encode(r)
	}
	var text strings.Builder
	fmt.Fprintf(&text, "device     %s (%s), %s kernels, copies at %.1f GB/s\n", r.Device, r.DeviceName, r.Kernels, r.CopyGBps)
	fmt.Fprintf(&text, "ranks      %d (%s) as %s, %s of heap each\n", r.Ranks, cli.Nodes(r.NodeSizes), either(r.Processes, "processes", "goroutines"), cli.Size(float64(r.HeapBytes)))
	fmt.Fprintf(&text, "transport  %s\n", either(r.Transport == "", "none: one node", r.Transport))
	if r.PCIe != nil {
		fmt.Fprintf(&text, "slots      in host memory; a GPU copies to it at %.1f and from it at %.1f GB/s\n", r.PCIe.ToHost, r.PCIe.FromHost)
	}
	fmt.Fprintf(&text, "shape      %s\n", r.shape)
	if r.TimedRank != nil {
		fmt.Fprintf(&text, "timed      rank %d alone, %s\n", *r.TimedRank, either(len(r.NodeSizes) > 1, "which all others mirror", "which has the most bytes on its link"))
	}
	fmt.Fprintf(&text, "imbalance  the busiest rank has %.2f times the mean", r.RankImbalance)
	if r.DefaultPlacement != nil {
		fmt.Fprintf(&text, ", and %.2f with the default placement", r.DefaultPlacement.RankImbalance)
	}
	text.WriteString("\n\n")
	r.table(&text)
	if s := r.Signals; s != nil {
		fmt.Fprintf(&text, "\nsignals    a product of %.1f µs and a send half of %.1f take %.1f together, which hides %.0f%% of the send half",
			s.ProductUs, s.SendUs, s.BothUs, 100*s.Hidden)
	}
	if r.ReleaseUs != nil {
		fmt.Fprintf(&text, "\nrelease    %.1f µs after the last arrival", *r.ReleaseUs)
	}
	fmt.Fprintf(&text, "\n%s\n", either(r.Verified, "verified   every row matches the reference", "WRONG      "+r.Wrong))
	whole := text.String()
	if r.Sweep != nil {
		whole = r.Sweep.script(whole)
	}
	_, err := io.WriteString(out.stdout, whole)
	return err
}

// script returns the sweep, after some other text, for a shell to read. All but the
// best variables is a comment.
func (s *sweep) script(before string) string {
	var comment, script strings.Builder
	fmt.Fprintf(&comment, "%s\n%13s  %13s  settings\n", before, "dispatch, µs", "combine, µs")
	for _, t := range s.Trials {
		if t.Skipped != "" {
			fmt.Fprintf(&comment, "%28s  %v: %s\n", "skipped", t.Variables, t.Skipped)
		} else {
			fmt.Fprintf(&comment, "%13.1f  %13.1f  %v\n", t.DispatchUs, t.CombineUs, t.Variables)
		}
	}
	if s.DefaultsUs > s.BestUs {
		fmt.Fprintf(&comment, "\nThe defaults take %.0f%% longer than the best: %.1f µs against %.1f.\n", 100*(ratio(s.DefaultsUs, s.BestUs)-1), s.DefaultsUs, s.BestUs)
	} else {
		fmt.Fprintf(&comment, "\nThe defaults are the best: no other setting was reliably over %.0f%% faster.\n", 100*(noise-1))
	}
	for line := range strings.Lines(comment.String()) {
		fmt.Fprintln(&script, strings.TrimSpace("# "+line))
	}
	for _, assignment := range s.Best.assignments() {
		fmt.Fprintln(&script, "export", assignment)
	}
	return script.String()
}

func (r *report) table(text io.Writer) {
	w := tabwriter.NewWriter(text, 0, 0, 2, ' ', tabwriter.AlignRight)
	columns, heads := []*figures{r.Dispatch, r.Combine}, []string{"dispatch", "combine"}
	if other := r.DefaultPlacement; other != nil {
		columns, heads = []*figures{r.Dispatch, other.Dispatch, r.Combine, other.Combine}, []string{"dispatch", "by default", "combine", "by default"}
	}
	line := func(name string, cell func(*figures) string) {
		var cells []string
		for _, f := range columns {
			cells = append(cells, cell(f))
		}
		if cmp.Or(cells...) != "" {
			fmt.Fprintf(w, "%-26s\t%s\t\n", name, strings.Join(cells, "\t"))
		}
	}
	number := func(name, format string, value func(*figures) *float64) {
		line(name, func(f *figures) string {
			if value(f) == nil {
				return ""
			}
			return fmt.Sprintf(format, *value(f))
		})
	}
	bytes := func(name string, value func(*figures) (moved, ideal int64)) {
		line(name+" bytes", func(f *figures) string { moved, _ := value(f); return humanize.Comma(moved) })
		line("  ideal", func(f *figures) string { _, ideal := value(f); return humanize.Comma(ideal) })
	}
	line("", func(f *figures) string { return heads[slices.Index(columns, f)] })
	number("median, µs", "%.1f", func(f *figures) *float64 { return &f.MedianUs })
	number("99th percentile, µs", "%.1f", func(f *figures) *float64 { return &f.P99Us })
	if r.Mode == "bulk" {
		number("median with planning, µs", "%.1f", func(f *figures) *float64 { return f.FreshMedianUs })
	}
	number("per rank in turn, µs", "%.1f", func(f *figures) *float64 { return f.PerRankUs })
	if r.TimedRank != nil {
		number("median in a graph, µs", "%.1f", func(f *figures) *float64 { return f.GraphUs })
		number("link, GB/s", "%.1f", func(f *figures) *float64 { return f.LinkGBps })
		number("link, µs", "%.1f", func(f *figures) *float64 { return f.LinkUs })
		number("time over the link", "%.3f", func(f *figures) *float64 { return over(f.MedianUs, f.LinkUs) })
		number("wire, µs", "%.1f", func(f *figures) *float64 { return f.WireUs })
		number("time over the wire", "%.3f", func(f *figures) *float64 { return over(f.MedianUs, f.WireUs) })
		number("a hook that is called late, µs", "%.1f", func(f *figures) *float64 { return f.LateHookUs })
	}
	number("floor, µs", "%.1f", func(f *figures) *float64 { return &f.FloorUs })
	number("time over the floor", "%.2f", func(f *figures) *float64 { return new(ratio(f.MedianUs, f.FloorUs)) })
	number("GB/s read and written", "%.1f", func(f *figures) *float64 { return &f.GBps })
	line("waves", func(f *figures) string { return fmt.Sprint(f.Waves) })
	line("calls timed (clock)", func(f *figures) string { return fmt.Sprintf("%d (%s)", f.Iters, f.Clock) })
	if r.Mode == "decode" && r.TimedRank == nil {
		line("Go allocations per call", func(f *figures) string { return fmt.Sprint(f.allocsPerCall) })
	}
	if slices.Max(r.NodeSizes) > 1 {
		bytes("peer", func(f *figures) (int64, int64) { return f.PeerBytes, f.IdealPeerBytes })
	}
	if len(r.NodeSizes) > 1 {
		bytes("network", func(f *figures) (int64, int64) { return f.NetworkBytes, f.IdealNetworkBytes })
		line("  with a row per expert", func(f *figures) string { return humanize.Comma(f.perExpertBytes) })
	}
	if r.PCIe != nil {
		number("copies over PCIe, µs", "%.1f", func(f *figures) *float64 { return f.PCIeUs })
		line("share of the PCIe rate", func(f *figures) string {
			if f.PCIeUs == nil {
				return ""
			}
			return fmt.Sprintf("%.2f", ratio(*f.PCIeUs, f.MedianUs))
		})
	}
	if r.Dispatch.BareUs != nil {
		number("bare transport, µs", "%.1f", func(f *figures) *float64 { return f.BareUs })
		number("share of its rate", "%.2f", func(f *figures) *float64 { return new(ratio(*f.BareUs, f.MedianUs)) })
	}
	_ = w.Flush()
}

// over returns a time as a multiple of another, if there is one.
func over(us float64, unit *float64) *float64 {
	if unit == nil {
		return nil
	}
	return new(ratio(us, *unit))
}

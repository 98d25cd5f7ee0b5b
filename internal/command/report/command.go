package report

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/shunter-ep/shunter/internal/command/support/cli"
	"github.com/shunter-ep/shunter/internal/observe/trace"
)

type options struct{ page, perfetto, group string }

// Command returns the report command.
func Command() *cobra.Command {
	o := options{page: "report.html"}
	cmd := &cobra.Command{
		Use:   "report DIR",
		Short: "Say what held a group up, from its ranks' traces",
		Long: `Report reads the traces that the ranks of a group have left in a directory. It
prints how much of the time went to waiting, and whether a slow rank, a slow link
or a hot expert is the cause. It writes one page with the evidence, which needs
no network.

Ranks write traces when their group breaks, on request, and for --trace.`,
		Example: `  shunter bench --trace traces && shunter report traces -o report.html
  shunter report traces --perfetto rounds.json`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) != 1 {
				return errors.New("give the one directory that holds the traces; see shunter report --help")
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error { return o.run(args[0], cmd.OutOrStdout()) },
	}
	set := cmd.Flags()
	set.SortFlags = false
	set.VarP(cli.Path(&o.page), "output", "o", "the `page` to write")
	set.Var(cli.Path(&o.perfetto), "perfetto", "also write every step to this JSON `file`, which Perfetto opens")
	set.StringVar(&o.group, "group", "", "the `id` that begins the names of a group's files (default the latest)")
	return cmd
}

func (o *options) run(dir string, stdout io.Writer) error {
	for _, path := range []string{o.page, o.perfetto} {
		if strings.HasSuffix(path, trace.Extension) {
			return fmt.Errorf("%s has the name of a trace; choose another", path)
		}
	}
	if o.perfetto != "" && filepath.Clean(o.perfetto) == filepath.Clean(o.page) {
		return errors.New("--output and --perfetto name the same file")
	}
	g, err := open(dir, o.group)
	if err != nil {
		return errors.New(cli.Printable(err.Error()))
	}
	g.alignClocks()
	v := g.analyze()
	if err := writeFile(o.page, func(w io.Writer) error { return g.writePage(w, v) }); err != nil {
		return err
	}
	written := o.page
	if o.perfetto != "" {
		if err := writeFile(o.perfetto, g.writePerfetto); err != nil {
			return err
		}
		written += " and " + o.perfetto
	}
	_, err = fmt.Fprintf(stdout, "%s\nWrote %s.\n", v.text(), written)
	return err
}

func writeFile(path string, write func(io.Writer) error) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	return errors.Join(write(file), file.Close())
}

func (v *analysis) text() string {
	var text strings.Builder
	if len(v.Findings) == 0 {
		fmt.Fprintf(&text, "%s\n  %s\n", v.Outcome.Title, v.Outcome.Why)
	}
	for _, f := range v.Findings {
		fmt.Fprintf(&text, "%s: %s\n  %s\n  %s\n", capital(string(f.Cause)), cli.Printable(f.Title), cli.Printable(f.Evidence), cli.Printable(f.Advice))
	}
	if v.Waits != "" {
		fmt.Fprintln(&text, cli.Printable(v.Waits))
	}
	for _, note := range v.Notes {
		fmt.Fprintln(&text, cli.Printable(note))
	}
	return text.String()
}

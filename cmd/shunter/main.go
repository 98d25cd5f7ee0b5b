// Command shunter measures and checks Shunter on the machines where it runs.
package main

import (
	"os"

	"github.com/spf13/cobra"

	"github.com/shunter-ep/shunter/internal/bench"
	"github.com/shunter-ep/shunter/internal/doctor"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/launch"
	"github.com/shunter-ep/shunter/internal/place"
	"github.com/shunter-ep/shunter/internal/report"
	"github.com/shunter-ep/shunter/internal/soak"
)

func main() { os.Exit(launch.Execute(rootCommand())) }

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:     "shunter",
		Short:   "Dispatch and combine for mixture-of-experts layers",
		Version: engine.Version,
	}
	root.AddCommand(bench.Command(), place.Command(), soak.Command(), doctor.Command(), report.Command())
	return root
}

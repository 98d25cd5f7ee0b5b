// Command shunter measures and checks Shunter on the machines where it runs.
package main

import (
	"os"

	"github.com/spf13/cobra"

	"github.com/shunter-ep/shunter/internal/command/bench"
	"github.com/shunter-ep/shunter/internal/command/doctor"
	"github.com/shunter-ep/shunter/internal/command/place"
	"github.com/shunter-ep/shunter/internal/command/report"
	"github.com/shunter-ep/shunter/internal/command/soak"
	"github.com/shunter-ep/shunter/internal/command/support/spawn"
	"github.com/shunter-ep/shunter/internal/engine/config"
)

func main() { os.Exit(spawn.Execute(rootCommand())) }

func rootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:     "shunter",
		Short:   "Dispatch and combine for mixture-of-experts layers",
		Version: config.Version,
	}
	root.AddCommand(bench.Command(), place.Command(), soak.Command(), doctor.Command(), report.Command())
	return root
}

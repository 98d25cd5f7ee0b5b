package main

import (
	"fmt"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

func TestListingOfCommands(t *testing.T) {
	testenv.Listing(t, "../../internal/verify/api/commands.txt", listCommand(rootCommand()))
}

func listCommand(cmd *cobra.Command) []string {
	lines := []string{cmd.CommandPath()}
	cmd.LocalFlags().VisitAll(func(f *pflag.Flag) {
		names := "--" + f.Name
		if f.Shorthand != "" {
			names += ", -" + f.Shorthand
		}
		lines = append(lines, fmt.Sprintf("%s %s %s = %q", cmd.CommandPath(), names, f.Value.Type(), f.DefValue))
	})
	for _, sub := range cmd.Commands() {
		lines = append(lines, listCommand(sub)...)
	}
	return lines
}

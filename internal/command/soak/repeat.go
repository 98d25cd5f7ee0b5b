package soak

import (
	"fmt"
	"strings"

	"github.com/spf13/pflag"

	"github.com/shunter-ep/shunter/internal/command/support/spawn"
)

// repeat returns the command that runs the same iterations up to the given number.
func (o *options) repeat(j *job, kind string, iterations int) string {
	words := []string{"shunter soak", fmt.Sprint("--seed ", j.Seed), fmt.Sprint("--rounds ", iterations), "--device " + kind}
	// The default topology depends on the machine, so it is spelled out.
	words = append(words, topologyFlags(spawn.NodeSizes(j.Nodes)))
	o.given.Visit(func(f *pflag.Flag) {
		switch f.Name {
		case "seed", "rounds", "device", "nodes", "ranks-per-node", "json", "trace":
		case "fault":
			words = append(words, "--fault "+strings.Join(o.faults.names(), ","))
		case "processes":
			if o.Processes {
				words = append(words, "--processes")
			}
		default:
			if value := strings.ReplaceAll(f.Value.String(), " ", ""); value != "" {
				words = append(words, "--"+f.Name+" "+value)
			}
		}
	})
	return strings.Join(words, " ")
}

func topologyFlags(sizes []int) string {
	for _, size := range sizes {
		if size != sizes[0] {
			return "--nodes " + strings.ReplaceAll(strings.Trim(fmt.Sprint(sizes), "[]"), " ", ",")
		}
	}
	return fmt.Sprintf("--nodes %d --ranks-per-node %d", len(sizes), sizes[0])
}

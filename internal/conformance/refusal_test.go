package conformance

import (
	"slices"
	"testing"
)

const killed = "killed"

func (j job) blames(rank int) bool { return slices.Contains(j.Culprits, rank) }

func testRefusals(*testing.T, *team, int) {}

package nettest

import (
	"testing"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/engine/config"
	"github.com/shunter-ep/shunter/internal/network/transport/transporttest"
)

func TestTwoRailsOfSoftRoCE(t *testing.T) {
	if transporttest.InGuest(t) {
		testTwoRails(t, engine.Settings{Transport: config.Auto}, "verbs")
	}
}

func TestFailoverOnSoftRoCE(t *testing.T) {
	if transporttest.InGuest(t) {
		s := engine.Settings{Transport: "verbs"}
		testFailover(t, s)
		t.Run("port down", func(t *testing.T) { testSoftRoCERailDown(t, s) })
	}
}

//go:build fabric && cgo && linux

package nettest

import (
	"os"
	"testing"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/network/transport/transporttest"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

func TestTwoRailsOfLibfabric(t *testing.T) {
	t.Setenv("FI_PROVIDER", "tcp")
	testTwoRails(t, engine.Settings{Transport: "fabric", Getenv: os.Getenv}, "fabric")
}

func TestTwoRailsOfLibfabricOnSoftRoCE(t *testing.T) {
	if transporttest.InGuest(t) {
		t.Setenv("FI_PROVIDER", "verbs")
		testTwoRails(t, engine.Settings{Transport: "fabric", Getenv: os.Getenv}, "fabric")
	}
}

func TestFailoverOnLibfabric(t *testing.T) {
	testenv.From(t, testenv.Full)
	t.Setenv("FI_PROVIDER", "tcp")
	testFailover(t, engine.Settings{Transport: "fabric", Getenv: os.Getenv})
}

func TestProcessesSurviveACutRailOfLibfabric(t *testing.T) {
	testenv.From(t, testenv.Full)
	t.Parallel()
	testProcessesSurviveACut(t, "SHUNTER_TRANSPORT=fabric FI_PROVIDER=tcp")
}

func TestFailoverOfLibfabricOnSoftRoCE(t *testing.T) {
	testenv.From(t, testenv.Long)
	if transporttest.InGuest(t) {
		t.Setenv("FI_PROVIDER", "verbs")
		s := engine.Settings{Transport: "fabric", Getenv: os.Getenv}
		testFailover(t, s)
		t.Run("port down", func(t *testing.T) { testSoftRoCERailDown(t, s) })
	}
}

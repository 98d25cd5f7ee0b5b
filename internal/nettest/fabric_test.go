//go:build fabric && cgo && linux

package nettest

import (
	"os"
	"testing"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/transport/transporttest"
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

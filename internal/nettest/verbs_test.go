package nettest

import (
	"testing"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/transport/transporttest"
)

func TestTwoRailsOfSoftRoCE(t *testing.T) {
	if transporttest.InGuest(t) {
		testTwoRails(t, engine.Settings{Transport: engine.Auto}, "verbs")
	}
}

package shunter_test

import (
	"testing"

	"github.com/shunter-ep/shunter"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
)

func TestCausesAreThoseOfTheEngine(t *testing.T) {
	for public, inner := range map[shunter.Cause]diagnosis.Cause{
		shunter.CauseRefused: engine.CauseRefused, shunter.CauseMismatch: diagnosis.CauseMismatch,
		shunter.CauseAbsent: diagnosis.CauseAbsent, shunter.CauseFrozen: diagnosis.CauseFrozen,
		shunter.CauseDead: diagnosis.CauseDead, shunter.CauseClosed: diagnosis.CauseClosed,
		shunter.CauseLink: diagnosis.CauseLink, shunter.CauseDevice: diagnosis.CauseDevice,
		shunter.CauseCancelled: diagnosis.CauseCancelled,
	} {
		if string(public) != string(inner) {
			t.Errorf("the engine calls the cause %q %q", public, inner)
		}
	}
}

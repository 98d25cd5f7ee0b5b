package engine

import (
	"context"
	"math"
	"testing"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

func TestASpinForCountsEndsWithAnyResult(t *testing.T) {
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	for name, test := range map[string]struct {
		ctx   context.Context
		block *layout.ControlBlock
	}{
		"counts":         {t.Context(), &layout.ControlBlock{Counted: 1}},
		"refusal":        {t.Context(), &layout.ControlBlock{Refusals: 3, Collected: 2}},
		"failed wait":    {t.Context(), &layout.ControlBlock{Failed: 1}},
		"aborted wait":   {t.Context(), &layout.ControlBlock{Abort: 1}},
		"end of context": {cancelled, &layout.ControlBlock{}},
	} {
		if got := spinForCounts(test.ctx, test.block, math.MaxInt64); got != (name == "counts") {
			t.Errorf("after the %s, the spin has returned %v", name, got)
		}
	}
	if spinForCounts(t.Context(), &layout.ControlBlock{Refusals: 3, Collected: 3}, briefSpin) {
		t.Error("the spin has found counts that never came")
	}
}

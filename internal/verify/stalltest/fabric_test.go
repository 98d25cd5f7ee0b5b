//go:build fabric && cgo && linux

package stalltest

import (
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

func TestLibfabricGoesOnWithoutADeadRank(t *testing.T) {
	testenv.From(t, testenv.Full)
	t.Setenv("FI_PROVIDER", "tcp")
	s := spec{Device: device.CPU, Nodes: []int{2, 2}, Timeout: time.Minute, Shrink: true, Traces: t.TempDir(), Transport: "fabric"}
	children := launch(t, s, new(sharedLog))
	signal(t, children, syscall.SIGKILL, 2)
	awaitMask(t, without(children, 2), 1, 2)
}

// The dispatches are never combined, so no recovery starts by itself, as in the replay of a graph.
func TestLibfabricFailsBeforeAMaskedRankCanWriteLate(t *testing.T) {
	testenv.From(t, testenv.Full)
	t.Setenv("FI_PROVIDER", "tcp")
	m := join(t, spec{Device: device.CPU, Nodes: []int{2, 2}, Timeout: 2 * time.Second, Shrink: true, Transport: "fabric"})
	for _, o := range each(m.ranks[:3], func(r *rank) outcome {
		var err error
		for calls := 0; err == nil && calls < 4; calls++ {
			err = r.dispatch(t.Context())
		}
		return outcomeOf(err)
	}) {
		if o.Cause != diagnosis.CauseAbsent || !slices.Equal(o.Ranks, []int{3}) || !strings.Contains(o.Message, "libfabric") {
			t.Fatalf("the fourth call, which frees a slot that rank 3 may yet write, gave %+v", o)
		}
	}
	cleanMasks(t, m.ranks)
	wantMask(t, m.ranks)
}

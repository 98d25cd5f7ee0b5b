package shunter_test

import (
	"errors"
	"os"
	"testing"

	"github.com/shunter-ep/shunter"
	"github.com/shunter-ep/shunter/internal/observe/trace"
)

func TestWriteTrace(t *testing.T) {
	onBothDevices(t, func(t *testing.T, device string) {
		g := join(t, shunter.Config{Size: 1, Device: device, Metrics: "0"})[0]
		must(g.Plan(t.Context(), shunter.PlanArgs{Tokens: 1, TopK: 1, Experts: 1, IDs: upload(g, []int64{0})}))
		file := must(os.Open(must(g.WriteTrace(t.TempDir()))))
		defer file.Close()
		if got := must(trace.Read(file)); got.Device != device || len(got.Rounds) != 1 || got.Rounds[0].Kind != "plan" {
			t.Errorf("the trace is %+v", got)
		}
		if _, err := g.WriteTrace(must(t.TempDir(), g.Close())); !errors.Is(err, shunter.ErrClosed) {
			t.Errorf("after Close: %v", err)
		}
	})
}

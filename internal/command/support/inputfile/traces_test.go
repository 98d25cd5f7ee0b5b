package inputfile

import (
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/observe/trace"
)

func TestTracesThatCannotGiveLoadsAreRefused(t *testing.T) {
	load := func(rank int, layer *int) *trace.Load {
		return &trace.Load{Experts: 4, First: 2 * rank, Rows: []int32{3, 5}, Layer: layer}
	}
	for want, loads := range map[string][]*trace.Load{
		"has no .trace files":         {},
		"names its layer":             {load(0, nil), load(1, nil)},
		"no trace of rank 1":          {load(0, new(3))},
		"but rank 1 names layer 4":    {load(0, new(3)), load(1, new(4))},
		"no named dispatch in common": {load(0, new(3)), {Experts: 4, First: 2, Rows: []int32{3, 5}, Layer: new(3), Placer: 1}},
		"has the loads of only 1":     {load(0, new(3)), {Experts: 4, First: 2, Rows: []int32{3}, Layer: new(3)}},
	} {
		dir := t.TempDir()
		for rank, l := range loads {
			saved := trace.Trace{
				Header: trace.Header{Group: "g", Rank: rank, Hosts: []string{"a", "a"}, Nodes: []int{0, 0}},
				Rounds: []trace.Round{{Number: 1, Kind: "dispatch", Steps: []trace.Step{{Name: trace.Deliver}}, Load: l}},
			}
			if _, err := saved.Save(dir); err != nil {
				t.Fatal(err)
			}
		}
		if _, err := ReadLoads([]string{dir}, 0); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("wanted %q, got %v", want, err)
		}
	}
}

package cpu

import (
	"testing"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

var totals, bases = make([]int32, 256), make([]int32, 9)

// BenchmarkRecorder times all that a dispatch and its combine do for the flight
// recorder, on one of 8 ranks with 256 experts.
func BenchmarkRecorder(b *testing.B) {
	var r recorder
	if err := r.open(); err != nil {
		b.Fatal(err)
	}
	defer r.close()
	g := &layout.Group{Ranks: 8}
	c := &layout.Call{Plan: layout.Plan{LocalExperts: 32, Totals: mem.PtrTo(totals), Bases: mem.PtrTo(bases)}}
	calls := [][]layout.Op{{layout.OpRoute, layout.OpPack, layout.OpWait, layout.OpDeliver}, {layout.OpReturn, layout.OpWait, layout.OpSum}}
	b.ReportAllocs()
	for n := layout.Round(0); b.Loop(); {
		r.load(g, c, n)
		for _, ops := range calls {
			r.tick()
			for _, op := range ops {
				r.stamp(c, layout.Step{Op: op}, n)
			}
			n++
		}
	}
}

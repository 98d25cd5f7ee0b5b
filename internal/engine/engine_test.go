package engine

import (
	"errors"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

func wantError(t *testing.T, err error, phrase string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), phrase) {
		t.Errorf("wanted an error with %q, got %v", phrase, err)
	}
}

// variables stands in for an environment, given as NAME=value, separated by semicolons.
func variables(list string) func(string) string {
	return func(name string) string {
		_, rest, _ := strings.Cut(";"+list, ";"+strings.TrimPrefix(name, "SHUNTER_")+"=")
		value, _, _ := strings.Cut(rest, ";")
		return value
	}
}

func TestJoinNamesBadSettings(t *testing.T) {
	for want, s := range map[string]Settings{
		"negative: heap -1":               {Size: 1, Heap: -1},
		"ranks is 1025, but must be from": {Size: 1025},
		"set SHUNTER_HEAP to at least":    {Size: 2, Heap: 4096},
	} {
		s.Device, s.Getenv = "cpu", variables("")
		_, err := JoinLocal(t.Context(), s)
		wantError(t, err, want)
	}
}

// alone returns a group of one rank with a dispatch and a combine that it accepts.
func alone(t *testing.T, shape plan.Shape) (*Group, *Plan, Dispatch, Combine) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	g, err := Join(t.Context(), Settings{Device: "cpu", Heap: 1, RaiseHeap: true, Getenv: variables("")})
	must(err)
	t.Cleanup(func() { must(g.Close()) })
	alloc := func(bytes int64) mem.Span {
		s, err := g.Alloc(bytes)
		must(err)
		must(g.Write(s.Addr, make([]byte, bytes)))
		return s
	}
	shape.Tokens, shape.TopK, shape.Experts, shape.Capacity, shape.Cap = 2, 1, 1, true, 2
	p, err := g.NewPlan(shape)
	must(err)
	p.SendTable, p.RecvTable = alloc(p.SendTableBytes()), alloc(p.RecvTableBytes())
	d := Dispatch{Route: true, Routing: Routing{IDs: alloc(16)}, In: alloc(64), Out: alloc(64), RowBytes: 16}
	if shape.ByRoutingMap {
		d.Routing = Routing{Map: alloc(2)}
	}
	m := Combine{In: d.Out, Out: d.In, Hidden: 8}
	_, err = g.Dispatch(t.Context(), &p, &d, g.Queue())
	must(err)
	_, err = g.Combine(t.Context(), &p, &m, g.Queue())
	must(err)
	return g, &p, d, m
}

func TestBadDispatchesAreRefused(t *testing.T) {
	g, p, good, _ := alone(t, plan.Shape{})
	shared, err := g.AllocShared(t.Context(), 256)
	if err != nil {
		t.Fatal(err)
	}
	for want, change := range map[string]func(*Dispatch){
		"a row has 0 bytes":                      func(d *Dispatch) { d.RowBytes = 0 },
		"a row has 1048577 bytes":                func(d *Dispatch) { d.RowBytes = layout.MaxRowBytes + 1 },
		"a row has -1 scales":                    func(d *Dispatch) { d.ScaleWords = -1 },
		"a row has 4611686018427387904 scales":   func(d *Dispatch) { d.ScaleWords = 1 << 62 },
		"9 is not a cast":                        func(d *Dispatch) { d.Cast = 9 },
		"needs an even hidden size, not 7":       func(d *Dispatch) { d.Cast, d.RowBytes = layout.CastNVFP4, 14 },
		"needed for the global scale, but 0":     func(d *Dispatch) { d.Cast = layout.CastNVFP4 },
		"but no cast that takes one":             func(d *Dispatch) { d.GlobalScale = d.In },
		"only the output scales can be swizzled": func(d *Dispatch) { d.InScales.Swizzled = true },
		"swizzled, so they take no strides":      func(d *Dispatch) { d.Cast, d.OutScales = layout.CastMXFP8, Scales{Swizzled: true, RowStride: 1} },
		"a cast needs rows of BF16":              func(d *Dispatch) { d.Cast, d.RowBytes = layout.CastPlain, 15 },
		"16 bytes are needed for the ids, but 8": func(d *Dispatch) { d.Routing.IDs.Bytes = 8 },
		"the ids is not a multiple of 8":         func(d *Dispatch) { d.Routing.IDs.Addr += 4 },
		"the input rows is null":                 func(d *Dispatch) { d.In.Addr = 0 },
		"its input and its output overlap":       func(d *Dispatch) { d.Out.Addr = d.In.Addr + 31 },
		"needed for the output scales, but 0":    func(d *Dispatch) { d.Cast = layout.CastPlain },
		"the strides of the input scales":        func(d *Dispatch) { d.ScaleWords, d.InScales.RowStride = 1, -1 },
		"but their rows have none":               func(d *Dispatch) { d.ScaleWords, d.InScales.ExpertStride = 1, 1 },
		"needed for the weights":                 func(d *Dispatch) { d.Weighted = true },
		"it asks for weights, but sends none":    func(d *Dispatch) { d.OutWeights = d.Out },
		"only aligned experts have padding":      func(d *Dispatch) { d.ZeroPadding = true },
		"-1 is not a stride between sources":     func(d *Dispatch) { d.SourceStride = -1 },
		"must lie in the shared buffer":          func(d *Dispatch) { d.Shared = shared },
		"is 8, not a multiple of 16":             func(d *Dispatch) { d.Shared, d.Out.Addr = shared, shared.Span.Addr+8 },
		"was freed, or belongs to another group": func(d *Dispatch) { d.Shared = new(Shared) },
	} {
		d := good
		change(&d)
		_, err := g.Dispatch(t.Context(), p, &d, g.Queue())
		if wantError(t, err, want); !errors.Is(err, ErrRefused) {
			t.Errorf("%v is no refusal", err)
		}
		if _, err := g.Dispatch(t.Context(), p, &good, g.Queue()); err != nil {
			t.Errorf("after %q: %v", want, err)
		}
	}
	wantError(t, g.Count(t.Context(), p, good.Routing, g.Queue()), "is routed by its dispatch")
}

func TestBadCombinesAreRefused(t *testing.T) {
	summed := plan.Shape{ByExpert: true, Tree: plan.Tree{Ranks: true}}
	for _, test := range []struct {
		want   string
		shape  plan.Shape
		change func(*Combine)
	}{
		{"the hidden size is 0", summed, func(m *Combine) { m.Hidden = 0 }},
		{"is not a multiple of 2", summed, func(m *Combine) { m.In.Addr++ }},
		{"is not a multiple of 4", summed, func(m *Combine) { m.Element, m.Hidden, m.In.Addr = layout.ElementFP32, m.Hidden/2, m.In.Addr+2 }},
		{"must be from 1 to 262144", summed, func(m *Combine) { m.Element, m.Hidden = layout.ElementFP32, 1<<18+1 }},
		{"cannot sum rows of FP8", summed, func(m *Combine) { m.Element = layout.ElementFP8 }},
		{"needed for the ids", plan.Shape{ByExpert: true}, func(m *Combine) { m.IDs = mem.Span{Addr: m.In.Addr, Bytes: 7} }},
		{"its input and its output overlap", summed, func(m *Combine) { m.In = m.Out }},
		{"32 bytes are needed for the bias, but 30", summed, func(m *Combine) { m.Biases[1] = mem.Span{Addr: m.In.Addr, Bytes: 30} }},
		{"needed for the values to sum", summed, func(m *Combine) { m.SumsWeights = true }},
		{"or plan for late weights", summed, func(m *Combine) { m.Weights = m.In }},
		{"its plan is for late weights", plan.Shape{ByExpert: true}, func(m *Combine) { m.RowWeights = m.In }},
		{"can keep its addends", summed, func(m *Combine) { m.Addends = 1 }},
		{"room for -1 addends", summed, func(m *Combine) { m.Addends, m.Split = -1, true }},
		{"96 bytes are needed for the output rows", summed, func(m *Combine) { m.Addends, m.Split = 3, true }},
		{"cannot be weighted", plan.Shape{}, func(m *Combine) { m.Weights = m.In }},
		{"has no choices to sum values for", plan.Shape{ByRoutingMap: true}, func(m *Combine) { m.SumsWeights = true }},
	} {
		g, p, _, m := alone(t, test.shape)
		test.change(&m)
		_, err := g.Combine(t.Context(), p, &m, g.Queue())
		wantError(t, err, test.want)
	}
}

// Whichever field two calls differ in, the message must tell them apart.
func TestEveryDifferenceIsDescribed(t *testing.T) {
	base := layout.FixedHeader{Signature: layout.Signature{Kind: layout.KindDispatch}}
	changes := []func(*layout.FixedHeader){func(h *layout.FixedHeader) { h.Plan = layout.Named }}
	for word := range int(mem.SizeOf[layout.Signature]() / 4) {
		changes = append(changes, func(h *layout.FixedHeader) { mem.BytesOf(&h.Signature)[4*word]++ })
	}
	changes = append(changes,
		func(h *layout.FixedHeader) { h.Signature.Element = 77 }, func(h *layout.FixedHeader) { h.Signature.ScaleElement++ },
		func(h *layout.FixedHeader) { h.Signature.Placer++ })
	for flag := layout.ByExpert; flag <= layout.SumsWeights; flag *= 2 {
		changes = append(changes, func(h *layout.FixedHeader) { h.Signature.Flags ^= flag })
	}
	base.Signature.Flags = layout.Direct
	for _, change := range changes {
		other := base
		if change(&other); describe(&base, &other) == describe(&other, &base) {
			t.Errorf("%+v and %+v are both %q", base, other, describe(&base, &other))
		}
	}
}

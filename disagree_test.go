package shunter_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter"
	"github.com/shunter-ep/shunter/internal/command/support/workload"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// In these tests one rank, the odd one, changes one argument of a layer. Either all ranks
// must refuse the same call, or every output must be what it is without the change. Other
// tests compare that with the reference.

const (
	trioSize, trioExperts, trioTokens = 3, 6, 6
	// roomy is the size of every buffer. It holds the rows of any small change of shape,
	// so that the odd rank's own checks do not hide whether the ranks compare it.
	roomy = 32 << 10
	// unwritten fills an output beforehand.
	unwritten = 0x5a
)

// arguments are all that a rank gives to the three calls of a layer.
type arguments struct {
	Plan     shunter.PlanArgs
	Dispatch shunter.DispatchArgs
	Combine  shunter.CombineArgs
	// These make a call in two halves, or with another plan of the same shape.
	SplitDispatch, SplitCombine         bool
	DispatchOtherPlan, CombineOtherPlan bool
}

// ownFields are those, apart from buffers, in which ranks may differ. A difference in any
// other must be refused, even if it would change no byte: it changes what the bytes mean.
var ownFields = []string{"Tokens", "Stream", "Scales.", "Split", "OtherPlan", "Layer", "MaxRows"}

// fields returns the leaves of a struct by their paths.
func fields(path string, v reflect.Value, into map[string]reflect.Value) map[string]reflect.Value {
	switch {
	case v.Kind() == reflect.Array:
		for i := range v.Len() {
			fields(fmt.Sprint(path, ".", i), v.Index(i), into)
		}
	case v.Kind() == reflect.Struct && v.Type() != reflect.TypeFor[shunter.Buffer]():
		for field, value := range v.Fields() {
			fields(path+"."+field.Name, value, into)
		}
	default:
		into[path[1:]] = v
	}
	return into
}

func fieldsOf(pointer any) map[string]reflect.Value {
	return fields("", reflect.ValueOf(pointer).Elem(), map[string]reflect.Value{})
}

// A scenario is a sound layer.
type scenario struct {
	seed                                   uint64
	odd                                    int
	tokens                                 [trioSize]int
	plan                                   shunter.PlanArgs
	cast                                   shunter.Cast
	element                                shunter.Element
	masked, placed, scaled, weighted, bias bool
	shared, split                          bool
}

func newScenario(seed uint64, r *rand.Rand) scenario {
	flip := func() bool { return r.IntN(2) == 0 }
	s := scenario{seed: seed, odd: r.IntN(trioSize), weighted: flip(), bias: flip(), split: flip(), placed: flip(), shared: r.IntN(3) == 0}
	for rank := range s.tokens {
		s.tokens[rank] = r.IntN(trioTokens)
	}
	s.plan = shunter.PlanArgs{TopK: 2, Experts: trioExperts, Cap: r.IntN(2) * trioTokens}
	switch r.IntN(6) {
	case 0:
		s.masked, s.placed, s.weighted, s.plan.TopK, s.plan.Experts = true, false, false, 0, 0
	case 1, 2:
	default:
		s.plan.Layout, s.plan.LateWeights, s.plan.Align = shunter.ByExpert, flip(), 2*r.IntN(2)
		if s.plan.Cap > 0 && flip() {
			s.plan.Align, s.plan.ExpertStride = 0, 2*trioSize*trioTokens
		}
	}
	switch r.IntN(4) {
	case 0:
		s.cast = shunter.Cast(1 + r.IntN(5))
	case 1:
		s.scaled = true
	case 2:
		s.element = shunter.Element(r.IntN(3))
	}
	return s
}

// A player is one rank of the three, with the memory that its layers use again and again.
type player struct {
	*shunter.Group
	buffers map[string]shunter.Buffer
	shared  [2]shunter.Buffer
	placers [2]*shunter.Placer
}

func newTrio(t *testing.T, groups []*shunter.Group) []*player {
	players := make([]*player, len(groups))
	onAll(t, groups, func(ctx context.Context, g *shunter.Group) error {
		p := &player{Group: g, buffers: map[string]shunter.Buffer{}}
		for i, ranks := range [][][]int{{{0, 1}, {2, 3}, {4, 5}}, {{5, 4}, {3, 2}, {1, 0}}} {
			p.shared[i] = must(g.AllocShared(ctx, 2*roomy))
			p.placers[i] = must(g.NewPlacer(ctx, &shunter.Placement{Experts: trioExperts, Ranks: ranks}, 0))
		}
		players[g.Rank()] = p
		return nil
	})
	return players
}

func repeated[T shunter.Number](values ...T) []byte {
	return bytes.Repeat(mem.Bytes(values), roomy/len(mem.Bytes(values))+1)[:roomy]
}

func filled(b shunter.Buffer, content []byte) shunter.Buffer {
	return must(b, shunter.Write(b, content))
}

// buffer returns the rank's buffer of that name, with that content.
func (p *player) buffer(name string, content []byte) shunter.Buffer {
	if _, made := p.buffers[name]; !made {
		p.buffers[name] = must(p.Alloc(roomy))
	}
	return filled(p.buffers[name], content)
}

// arguments returns the rank's part of a scenario. Its inputs cover more tokens than it has.
func (p *player) arguments(s scenario) *arguments {
	rank, blank := p.Rank(), repeated[byte](unwritten)
	r := rand.New(rand.NewPCG(s.seed, uint64(rank)))
	rows, weights, mask := make([]uint16, 1009), make([]float32, 101), make([]byte, 101)
	for i := range rows {
		rows[i] = 0x3c00 + uint16(r.IntN(0x400)) // This is an ordinary number in every type.
	}
	for i := range weights {
		weights[i], mask[i] = 1+r.Float32(), byte(r.IntN(2))
	}
	chosen := repeated(workload.Routing{Seed: s.seed, Experts: trioExperts, TopK: 2, Dropped: 0.1}.IDs(rank, 50)...)

	a := &arguments{Plan: s.plan, SplitDispatch: s.split, SplitCombine: s.split}
	d, m := &a.Dispatch, &a.Combine
	tokens, ids, routed := &a.Plan.Tokens, &a.Plan.IDs, &a.Plan.Mask
	if s.plan.Cap > 0 {
		tokens, ids, routed = &d.Tokens, &d.IDs, &d.Mask
	}
	if *tokens = s.tokens[rank]; s.masked {
		*routed = p.buffer("mask", repeated(mask...))
	} else {
		*ids, d.Counts = p.buffer("ids", chosen), p.buffer("counts", blank)
	}
	if s.placed {
		a.Plan.Placer = p.placers[0]
	}
	d.In, d.RowBytes, d.Cast, d.Element = p.buffer("in", repeated(rows...)), 64, s.cast, s.element
	d.Out, m.In = p.buffer("received", blank), p.buffer("returned", repeated(rows...))
	m.Out, m.Hidden, m.Element = p.buffer("sums", blank), 32, s.element
	if s.scaled {
		// All of a rank's scales are equal, so its strides change nothing.
		d.InScales.Words, d.ScaleWords = p.buffer("scales", repeated(int32(rank))), 2
	}
	if s.cast == shunter.CastNVFP4 {
		d.GlobalScale = p.buffer("global scale", repeated[float32](100))
	}
	if s.scaled || s.cast != shunter.NoCast {
		d.OutScales.Words = p.buffer("received scales", blank)
	}
	if s.shared {
		d.Out, m.In = filled(p.shared[0].Slice(0, roomy), blank), filled(p.shared[1].Slice(0, roomy), repeated(rows...))
		if d.OutScales.Words.Len() > 0 {
			d.OutScales.Words = filled(p.shared[0].Slice(roomy, 2*roomy), blank)
		}
	}
	if s.plan.Layout == shunter.ByRank && !s.masked {
		d.OutIDs = p.buffer("received ids", blank)
	}
	if s.bias {
		// The odd rank's bias is zero, so leaving it out changes nothing.
		m.Biases[0] = p.buffer("bias", map[bool][]byte{true: repeated[byte](0), false: repeated(rows...)}[rank == s.odd])
	}
	if s.plan.LateWeights {
		m.IDs = p.buffer("kept ids", chosen)
	}
	if s.weighted {
		d.Weights, d.OutWeights = p.buffer("weights", repeated(weights...)), p.buffer("received weights", blank)
		if s.plan.LateWeights {
			m.Weights = d.Weights
		} else if s.plan.Layout == shunter.ByExpert {
			m.RowWeights = d.Weights
		}
	}
	return a
}

// An ending is how a rank's layer ended: with the error of a call, or with its outputs.
type ending struct {
	call    string
	err     error
	outputs map[string][]byte
}

// play runs a layer. It first makes and dispatches another plan, whose routing differs.
func (p *player) play(ctx context.Context, s scenario, change func(*arguments)) ending {
	another := s
	another.seed, another.tokens = ^s.seed, [trioSize]int{3, 3, 3}
	a := p.arguments(another)
	other := must(p.Plan(ctx, a.Plan))
	defer func() { check(other.Free(ctx)) }()
	check(p.Dispatch(ctx, other, a.Dispatch))

	a = p.arguments(s)
	change(a)
	plan, err := p.Plan(ctx, a.Plan)
	if err != nil {
		return ending{call: "Plan", err: err}
	}
	defer func() { check(plan.Free(ctx)) }()
	pick := map[bool]*shunter.Plan{false: plan, true: other}
	finish := func(pending shunter.Pending, err error) error { return cmp.Or(err, pending.Finish(ctx)) }
	if a.SplitDispatch {
		err = finish(p.StartDispatch(ctx, pick[a.DispatchOtherPlan], a.Dispatch))
	} else {
		err = p.Dispatch(ctx, pick[a.DispatchOtherPlan], a.Dispatch)
	}
	if err != nil {
		return ending{call: "Dispatch", err: err}
	}
	if a.SplitCombine {
		err = finish(p.StartCombine(ctx, pick[a.CombineOtherPlan], a.Combine))
	} else {
		err = p.Combine(ctx, pick[a.CombineOtherPlan], a.Combine)
	}
	if err != nil {
		return ending{call: "Combine", err: err}
	}
	outputs := map[string][]byte{}
	for path, field := range fieldsOf(a) {
		if b, ok := field.Interface().(shunter.Buffer); ok && isOutput(path) && !field.IsZero() {
			// What a short buffer has no room for must not have been needed.
			outputs[path] = repeated[byte](unwritten)
			_ = shunter.Read(outputs[path][:b.Len()], b) // One that was freed stays unwritten.
		}
	}
	return ending{outputs: outputs}
}

func isOutput(path string) bool {
	return strings.Contains(path, ".Out") || strings.HasSuffix(path, ".Counts")
}

// mutate gives a field another value, and says which.
func (p *player) mutate(t *testing.T, r *rand.Rand, path string, field reflect.Value) string {
	switch value := field.Addr().Interface().(type) {
	case *bool:
		*value = !*value
	case *shunter.Stream:
		// On a GPU, only a real stream may be given.
		if p.Device().Kind == shunter.CPU {
			*value++
		}
	case **int:
		*value = new([]int{0, 7, -1, 1 << 20}[r.IntN(4)])
	case **shunter.Placer:
		*value = p.placers[1]
		if r.IntN(2) == 0 {
			*value = nil
		}
	case *shunter.Buffer:
		return p.mutateBuffer(t, r, value, field.IsZero(), isOutput(path))
	default:
		if !field.CanInt() {
			t.Errorf("teach this test to change %s", path)
			return ""
		}
		n := field.Int()
		near := []int64{n + 1, n + 1, n - 1, 2 * n, n / 2, n + 2, n + 16, 0, trioSize * trioTokens, -1, 1 << 40}
		near = slices.DeleteFunc(near, func(other int64) bool { return other == n })
		field.SetInt(near[r.IntN(len(near))])
	}
	return fmt.Sprint(field)
}

func (p *player) mutateBuffer(t *testing.T, r *rand.Rand, b *shunter.Buffer, absent, output bool) string {
	content := repeated[byte](0)
	if output {
		content = repeated[byte](unwritten)
	} else if !absent {
		content = download[byte](*b)
	}
	switch choice := r.IntN(6); {
	case choice == 0 && !absent:
		*b = shunter.Buffer{}
		return "left out"
	case choice == 1:
		*b = must(p.Alloc(roomy))
		check(b.Free(t.Context()))
		return "freed"
	case choice == 2:
		*b = filled(p.shared[1].Slice(roomy, 2*roomy), content)
		return "in the second shared buffer"
	case choice == 3 && !absent:
		// The bytes after its end are wrong, in case they are read.
		size := r.IntN(1 << r.IntN(12))
		*b = p.buffer("changed", append(content[:size:size], repeated[byte](1)[size:]...)).Slice(0, size)
		return fmt.Sprint("cut to ", size, " bytes")
	}
	offset := []int{0, 2, 4, 8, 16}[r.IntN(5)]
	*b = filled(p.buffer("changed", content).Slice(offset, roomy), content[:roomy-offset])
	return fmt.Sprint("elsewhere, at the offset ", offset)
}

func playAll(t *testing.T, players []*player, s scenario, change func(*player, *arguments)) []ending {
	endings, groups := make([]ending, len(players)), make([]*shunter.Group, len(players))
	for rank, p := range players {
		groups[rank] = p.Group
	}
	onAll(t, groups, func(ctx context.Context, g *shunter.Group) error {
		p := players[g.Rank()]
		endings[g.Rank()] = p.play(ctx, s, func(a *arguments) {
			if change != nil && p.Rank() == s.odd {
				change(p, a)
			}
		})
		if err := endings[g.Rank()].err; !errors.Is(err, shunter.ErrRefused) || change == nil {
			return err
		}
		return nil
	})
	return endings
}

// differences compares the outputs that both layers have.
func differences(got, want []ending) (paths []string) {
	for rank := range got {
		for path, output := range got[rank].outputs {
			if wanted, has := want[rank].outputs[path]; has && !bytes.Equal(output, wanted) {
				paths = append(paths, fmt.Sprintf("%s of rank %d", path, rank))
			}
		}
	}
	return paths
}

// disagree changes one field in one scenario, and reports whether that was refused.
func disagree(t *testing.T, players []*player, path string, seed uint64) (refused bool) {
	r := rand.New(rand.NewPCG(seed, 0))
	s := newScenario(seed, r)
	var change string
	var before, after arguments
	defer func() {
		if t.Failed() {
			t.Logf("%s was %s in %+v", path, change, s)
		}
	}()
	got := playAll(t, players, s, func(p *player, a *arguments) {
		before = *a
		change = p.mutate(t, r, path, fieldsOf(a)[path])
		after = *a
	})
	for rank, e := range got {
		if e.call != got[0].call {
			t.Fatalf("rank 0 ended with %q (%v), but rank %d with %q (%v)", got[0].call, got[0].err, rank, e.call, e.err)
		}
	}
	if got[0].err != nil {
		return true
	}
	own := fieldsOf(&after)[path].Kind() == reflect.Struct || slices.ContainsFunc(ownFields, func(name string) bool { return strings.Contains(path, name) })
	if !own && !sameMeaning(before, after) {
		t.Fatal("no rank refused it")
	}
	// The odd rank's tokens, and the way in which its scales lie, are its own affair.
	s.tokens[s.odd] = after.Plan.Tokens + after.Dispatch.Tokens
	if strings.HasPrefix(path, "Dispatch.OutScales") && !strings.HasSuffix(path, "Words") {
		delete(got[s.odd].outputs, "Dispatch.OutScales.Words")
	}
	// An output that is too small drops rows, and says so in its counts.
	if wrong := differences(got, playAll(t, players, s, nil)); wrong != nil && (path != "Plan.MaxRows" || !slices.Contains(wrong, fmt.Sprint("Dispatch.Counts of rank ", s.odd))) {
		t.Fatalf("no rank refused it, and these are wrong: %v", wrong)
	}
	return false
}

// sameMeaning reports whether the two differ only in how they spell a default.
func sameMeaning(a, b arguments) bool {
	for _, p := range []*shunter.PlanArgs{&a.Plan, &b.Plan} {
		if p.Align = max(p.Align, 1); p.Placer != nil && p.Experts == 0 {
			p.Experts = p.Placer.Seats()
		}
	}
	return reflect.DeepEqual(a, b)
}

func TestOneRankChangesAnArgumentOfALayer(t *testing.T) {
	onBothDevices(t, func(t *testing.T, device string) {
		if device == shunter.CUDA {
			testenv.From(t, testenv.Full)
		}
		// Each field gets this many scenarios, on one node and on two in turn.
		seeds := map[string]int{shunter.CPU: testenv.ByTier(t, 4, 12, 300), shunter.CUDA: testenv.ByTier(t, 1, 1, 10)}[device]
		var trios [2][]*player
		for i := range trios {
			trios[i] = newTrio(t, join(t, shunter.Config{Size: trioSize, Device: device, RanksPerNode: 2 * i, Transport: "tcp"}))
		}
		outcomes, seed := map[bool]int{}, uint64(0)
		for _, path := range slices.Sorted(maps.Keys(fieldsOf(new(arguments)))) {
			for range seeds {
				seed++
				outcomes[disagree(t, trios[seed%2], path, seed)]++
			}
		}
		if t.Logf("%d changes were refused, and %d were harmless", outcomes[true], outcomes[false]); len(outcomes) != 2 {
			t.Fail()
		}
	})
}

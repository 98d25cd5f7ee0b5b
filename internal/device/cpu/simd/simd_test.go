package simd

import (
	"fmt"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

func TestSelect(t *testing.T) {
	available := Available()
	t.Log("this CPU runs", available)
	if best, err := Select(""); err != nil || best.Name() != available[0] {
		t.Errorf("Select of the empty name = %v, %v; want %s", best, err, available[0])
	}
	if last := available[len(available)-1]; last != "portable" {
		t.Errorf("the last set is %s, want portable", last)
	}
	for name, want := range map[string]string{"avx512": "needs an x86-64 CPU with AVX-512", "neon": "unknown"} {
		_, err := selectFrom(name, []string{"avx2", "portable"})
		if err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "avx2, portable") {
			t.Errorf("selecting %s gave %v, want %q and the choices", name, err, want)
		}
	}
}

func TestTermLayoutMatchesTheGenerator(t *testing.T) {
	term := reflect.TypeFor[Term]()
	var got []uintptr
	for field := range term.Fields() {
		got = append(got, field.Offset)
	}
	if got, want := append(got, term.Size()), []uintptr{0, 8, 12, 13, 16}; !slices.Equal(got, want) {
		t.Errorf("Term's offsets and size are %v, but _gen/sum.go assumes %v", got, want)
	}
}

func drawRand(t *rapid.T) *rand.Rand { return rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0)) }

func TestCopy(t *testing.T) {
	sets := allSets(t)
	rapid.Check(t, func(t *rapid.T) {
		r := drawRand(t)
		data := make([]byte, rapid.OneOf(rapid.IntRange(0, 700), rapid.IntRange(0, 40000), rapid.Just(14336)).Draw(t, "bytes"))
		for i := range data {
			data[i] = byte(r.Uint32())
		}
		src := guardedCopy(t, data, drawPlace(t, 1))
		var outs []guarded
		var dsts []mem.Addr
		for range rapid.IntRange(0, 12).Draw(t, "dsts") {
			out := newGuarded(t, len(data), drawPlace(t, 1))
			outs, dsts = append(outs, out), append(dsts, out.addr)
		}
		for _, s := range sets {
			for _, stream := range []bool{false, true} {
				s.Copy(dsts, src.addr, int64(len(data)), stream)
				s.Fence()
				for i, out := range outs {
					expect(t, fmt.Sprintf("%s, stream %t, dst %d", s.Name(), stream, i), out, data)
					out.wipe()
				}
			}
		}
		expect(t, "src", src, data)
	})
}

var specials = []uint16{0, 1, 0x007F, 0x0080, 0x3F80, 0x3F81, 0x3B80, 0x7F7F, 0x7F80, 0x7F81, 0x7FC0, 0x7FFF}

// drawValues returns a source of BF16 values. Those of a narrow range of
// exponents cancel and tie, and the range may be at the denormals or near Inf.
func drawValues(t *rapid.T) func(n int) []uint16 {
	r := drawRand(t)
	low := rapid.SampledFrom([]int{0, 100, 120, 127, 250}).Draw(t, "exponent")
	spread := rapid.SampledFrom([]int{1, 4, 20, 255}).Draw(t, "spread")
	specialRate := rapid.SampledFrom([]float64{0, 0.003, 0.1, 1}).Draw(t, "specials")
	return func(n int) []uint16 {
		row := make([]uint16, n)
		for i := range row {
			row[i] = uint16((low+r.IntN(spread))%255<<7 | r.IntN(128))
			if r.Float64() < specialRate {
				row[i] = specials[r.IntN(len(specials))]
			}
			row[i] |= uint16(r.IntN(2)) << 15
		}
		return row
	}
}

var summed = []layout.Element{layout.ElementBF16, layout.ElementFP16, layout.ElementFP32}

// drawRows is drawValues for any type. An FP32 value has a BF16 in its high half, and an
// FP16 value has the same mantissa, with the exponent wrapped into its own range.
func drawRows(t *rapid.T, e layout.Element) func(n int) []uint16 {
	values, r := drawValues(t), drawRand(t)
	return func(n int) (row []uint16) {
		for _, x := range values(n) {
			extra := uint16(r.Uint32() * r.Uint32N(2))
			switch e {
			case layout.ElementFP16:
				x = x&0x8000 | (x>>7&0xFF+15*(x>>13&1^x>>14&1))%32<<10 | x&0x7F<<3 | extra&7
			case layout.ElementFP32:
				row = append(row, extra)
			}
			row = append(row, x)
		}
		return row
	}
}

var weights = rapid.OneOf(
	rapid.Just[float32](1),
	rapid.Float32Range(-2, 2),
	rapid.Map(rapid.Uint32Range(0x3E000000, 0x40000000), math.Float32frombits),
	rapid.Map(rapid.Uint32(), math.Float32frombits),
	rapid.SampledFrom([]float32{0, -1, 0.5, 0x1p-149, math.MaxFloat32, float32(math.Inf(-1)), float32(math.NaN())}),
)

// checkSum compares every set with want, into dst and then in place.
func checkSum(t failer, sets []*Set, e layout.Element, terms []Term, rows [][]uint16, want []uint16, nextPlace func() place) {
	t.Helper()
	for i, row := range rows {
		terms[i].Row = guardedCopy(t, row, nextPlace()).addr
	}
	dst, n := newGuarded(t, 2*len(want), nextPlace()), 2*len(want)/int(e.Bytes())
	for _, s := range sets {
		for _, stream := range []bool{false, true} {
			dst.wipe()
			s.Sum(dst.addr, e, terms, n, stream)
			s.Fence()
			expect(t, fmt.Sprintf("%s, stream %t", s.Name(), stream), dst, want)
		}
		if len(terms) > 0 {
			inPlace := slices.Clone(terms)
			inPlace[0].Row = dst.addr
			copy(dst.bytes(), mem.Bytes(rows[0]))
			s.Sum(dst.addr, e, inPlace, n, false)
			expect(t, s.Name()+" in place", dst, want)
		}
	}
}

func atEnd() place { return place{atEnd: true} }

func TestSum(t *testing.T) {
	for _, e := range summed {
		t.Run([]string{"BF16", "FP16", "FP32"}[e], func(t *testing.T) { testSum(t, e) })
	}
}

func testSum(t *testing.T, e layout.Element) {
	sets, size := allSets(t), int(e.Bytes())
	rapid.Check(t, func(t *rapid.T) {
		n := rapid.OneOf(rapid.IntRange(0, 70), rapid.IntRange(128, 600)).Draw(t, "n")
		values := drawRows(t, e)
		terms := make([]Term, rapid.IntRange(0, 10).Draw(t, "terms"))
		var rows [][]uint16
		var depth uint8
		for i := range terms {
			opens := rapid.Uint8Range(0, 2-depth).Draw(t, "open")
			closes := rapid.Uint8Range(0, depth+opens).Draw(t, "close")
			depth += opens - closes
			terms[i] = Term{Weight: weights.Draw(t, "weight"), Open: opens, Close: closes}
			rows = append(rows, values(n))
		}
		checkSum(t, sets, e, terms, rows, modelSum(e, terms, rows, n), func() place { return drawPlace(t, size) })
	})
}

func TestSumOfManyTerms(t *testing.T) {
	const n = 170
	r := rand.New(rand.NewPCG(1, 0))
	terms, rows := make([]Term, 1030), make([][]uint16, 1030)
	for i := range terms {
		terms[i].Weight = r.Float32() - 0.5
		for range n {
			rows[i] = append(rows[i], uint16(0x3C00+r.IntN(0x500)))
		}
	}
	for i := 0; i < len(terms); i += 10 {
		terms[i].Open, terms[i+4].Close, terms[i+5].Open, terms[i+9].Close = 2, 1, 1, 2
	}
	checkSum(t, allSets(t), layout.ElementBF16, terms, rows, modelSum(layout.ElementBF16, terms, rows, n), atEnd)
}

func everyBF16() []uint16 {
	all := make([]uint16, 1<<16)
	for i := range all {
		all[i] = uint16(i)
	}
	return all
}

func TestSumOfEveryValue(t *testing.T) {
	for _, e := range []layout.Element{layout.ElementBF16, layout.ElementFP16} {
		for _, weight := range []float32{1, 1.5} {
			terms, rows := []Term{{Weight: weight}}, [][]uint16{everyBF16()}
			checkSum(t, allSets(t), e, terms, rows, modelSum(e, terms, rows, 1<<16), atEnd)
		}
	}
}

func TestSumKnownValues(t *testing.T) {
	const one, three, minusOne, tiny = 0x3F80, 0x4040, 0xBF80, 0x0D80 // The last is 2^-100.
	// Three times this weight is 1.5 + 2^-24 + 2^-23, a tie in FP32.
	const tie = 0.5 + 0x1p-24
	for name, c := range map[string]struct {
		terms []Term
		xs    []uint16
		want  uint16
	}{
		"no terms give +0":         {nil, nil, 0},
		"-0 becomes +0":            {[]Term{{Weight: 1}}, []uint16{0x8000}, 0},
		"underflow keeps its sign": {[]Term{{Weight: -0x1p-100}}, []uint16{tiny}, 0x8000},
		"a denormal is kept":       {[]Term{{Weight: 0.5}}, []uint16{3}, 2},
		"Inf minus Inf":            {[]Term{{Weight: 1}, {Weight: 1}}, []uint16{0x7F80, 0xFF80}, 0x7FFF},
		"the product is not rounded": {
			[]Term{{Weight: 1.5}, {Weight: tie}}, []uint16{minusOne, three}, 0x3440,
		},
		// FP64 would lose the tiny term, see a tie and give 2^-22, not 2^-23.
		"the sum is rounded once": {
			[]Term{{Weight: -1}, {Weight: tie}, {Weight: 1.5}}, []uint16{tiny, three, minusOne}, 0x3400,
		},
		"a group is rounded": {
			[]Term{{Weight: 1}, {Weight: 1 + 0x1p-8, Open: 1, Close: 1}}, []uint16{minusOne, one}, 0,
		},
	} {
		t.Run(name, func(t *testing.T) {
			const n = 200
			var rows [][]uint16
			for _, x := range c.xs {
				rows = append(rows, slices.Repeat([]uint16{x}, n))
			}
			if got := modelSum(layout.ElementBF16, c.terms, rows, 1)[0]; got != c.want {
				t.Errorf("the model gives %#04x, want %#04x", got, c.want)
			}
			checkSum(t, allSets(t), layout.ElementBF16, c.terms, rows, slices.Repeat([]uint16{c.want}, n), atEnd)
		})
	}
}

func TestSumPanicsOnBadBrackets(t *testing.T) {
	for _, terms := range [][]Term{{{Close: 1}}, {{Open: 3, Close: 3}}, {{Open: 2}, {Open: 1}}} {
		func() {
			defer func() {
				if got := fmt.Sprint(recover()); !strings.Contains(got, "depth") {
					t.Errorf("%v: panic is %q, want one about the depth", terms, got)
				}
			}()
			allSets(t)[0].Sum(0, layout.ElementBF16, terms, 0, false)
		}()
	}
}

func fp8Format(pow2 bool) layout.Format {
	if pow2 {
		return layout.Formats[layout.CastPowerOfTwo].Format
	}
	return layout.Formats[layout.CastPlain].Format
}

func checkCast(t failer, sets []*Set, row []uint16, src, dst, scales place) {
	t.Helper()
	in := guardedCopy(t, row, src)
	for _, pow2 := range []bool{false, true} {
		want, wantScales := modelCast(row, pow2)
		for _, s := range sets {
			out, outScales := newGuarded(t, len(want), dst), newGuarded(t, 4*len(wantScales), scales)
			s.Cast(out.addr, outScales.addr, in.addr, len(row), fp8Format(pow2), 0)
			what := fmt.Sprintf("%s, pow2 %t", s.Name(), pow2)
			expect(t, what+", scales", outScales, wantScales)
			expect(t, what, out, want)
		}
	}
}

func TestCast(t *testing.T) {
	sets := allSets(t)
	rapid.Check(t, func(t *rapid.T) {
		n := rapid.OneOf(rapid.IntRange(0, 700), rapid.SampledFrom([]int{128, 256, 640})).Draw(t, "n")
		checkCast(t, sets, drawValues(t)(n), drawPlace(t, 2), drawPlace(t, 1), drawPlace(t, 1))
	})
}

func TestCastOfEveryBF16(t *testing.T) {
	sets := allSets(t)
	check := func(row []uint16) { checkCast(t, sets, row, atEnd(), atEnd(), atEnd()) }
	check(everyBF16())

	// Beside 448 the factor is 1, so every value meets FP8's grid unscaled.
	var row []uint16
	for block := range slices.Chunk(everyBF16(), 127) {
		row = append(append(row, block...), 0x43E0)
	}
	check(row)

	// Every value is the largest of a block, in every lane in turn. The model is
	// slow, so only the long tier takes more than every 61st value.
	stride := testenv.ByTier(t, 61, 61, 1)
	r := rand.New(rand.NewPCG(2, 0))
	row = nil
	for top := 0; top < 1<<16; top += stride {
		for range 128 {
			row = append(row, uint16(max(0, top&0x7FFF-r.IntN(20<<7))))
		}
		row[len(row)-1-top%127] = uint16(top)
	}
	check(row)
}

func TestCastKnownValues(t *testing.T) {
	// 448, -1, 2^-9, 2^-10 (a tie with 0), 17 (a tie), 19 (a tie), -0 and a NaN.
	in := guardedCopy(t, []uint16{0x43E0, 0xBF80, 0x3B00, 0x3A80, 0x4188, 0x4198, 0x8000, 0xFFC0}, atEnd())
	for _, s := range allSets(t) {
		out, scale := newGuarded(t, 8, atEnd()), newGuarded(t, 4, atEnd())
		s.Cast(out.addr, scale.addr, in.addr, 8, fp8Format(false), 0)
		expect(t, s.Name(), out, []byte{0x7E, 0xB8, 0x01, 0x00, 0x58, 0x5A, 0x80, 0x7F})
		expect(t, s.Name(), scale, []float32{1})
	}
}

func TestNothingAllocates(t *testing.T) {
	base := mem.Of(mapBytes(t, 1<<16))
	a, b, c := base+2, base+1<<14+6, base+1<<15
	for _, s := range allSets(t) {
		allocs := testing.AllocsPerRun(10, func() {
			s.Copy([]mem.Addr{b, c}, a, 1001, true)
			for _, e := range summed {
				s.Sum(a, e, []Term{{Row: b, Weight: 2, Open: 1}, {Row: c, Weight: 1, Close: 1}}, 2002/int(e.Bytes()), true)
			}
			s.Cast(b, c, a, 1001, layout.Formats[layout.CastUE8M0].Format, 0)
			s.Fence()
		})
		if allocs != 0 {
			t.Errorf("%s allocates %v times", s.Name(), allocs)
		}
	}
}

package driver_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
)

func TestDependentLaunchesKeepTheirOrder(t *testing.T) {
	r := newRig(t)
	add, data := must(r.Function(r.module(9, hopperPTX), "add")), r.upload(sequence(1000))
	for range 50 {
		check(t, r.LaunchDependent(add, 4, 256, 0, r.stream, params{data, data, 1000, 1}.bytes()))
	}
	wantSequence(t, r.download(data, 1000), 50)
}

func TestKernelsOnTwoStreamsMeet(t *testing.T) {
	eachTarget(t, func(t *testing.T, r *rig, m driver.Module) {
		exchange, side, done := must(r.Function(m, "exchange")), r.newStream(), r.event(r.NewEvent())
		words := r.upload(make([]uint32, 4))
		check(t, r.Launch(exchange, 1, 32, 0, r.stream, params{out: words, in: words + 8, value: 9}.bytes()))
		check(t, r.Launch(exchange, 1, 32, 0, side, params{out: words + 8, in: words, value: 9}.bytes()))
		check(t, r.EventRecord(done, side))
		check(t, r.StreamWaitEvent(r.stream, done))
		if got := r.download(words, 4); !slices.Equal(got, []uint32{9, 9, 9, 9}) {
			t.Errorf("the kernels wrote and saw %v", got)
		}
	})
}

func TestRowsPassThroughSharedMemory(t *testing.T) {
	eachTarget(t, func(t *testing.T, r *rig, m driver.Module) {
		const rows, words = 1001, 1001 * 128
		relay, sharedBytes := must(r.Function(m, "relay")), r.props.SharedBytes-1024
		check(t, r.SetMaxDynamicShared(relay, sharedBytes))
		in, out := r.upload(sequence(words)), r.upload(make([]uint32, words))
		check(t, r.Launch(relay, 3, 256, sharedBytes, r.stream, params{out, in, rows, 3}.bytes()))
		wantSequence(t, r.download(out, words), 3)
	})
}

// nearest returns the code, up to last, whose value is closest to x. Ties go to the even code.
func nearest(x float64, last int, value func(code int) float64) uint32 {
	low := 0
	for step := 1 << 14; step > 0; step /= 2 {
		if low+step <= last && value(low+step) <= x {
			low += step
		}
	}
	if middle := (value(low) + value(low+1)) / 2; low < last && (x > middle || x == middle && low%2 == 1) {
		low++
	}
	return uint32(low)
}

func narrow(bits uint32) (bf16, e4m3 uint32) {
	x := math.Abs(float64(math.Float32frombits(bits)))
	if math.IsNaN(x) {
		return 0x7FFF, 0x7F
	}
	format := func(mantissaBits, bias int) func(int) float64 {
		return func(code int) float64 {
			exponent := max(code>>mantissaBits, 1)
			return math.Ldexp(float64(code-(exponent-1)<<mantissaBits), exponent-bias-mantissaBits)
		}
	}
	return bits>>31<<15 | nearest(x, 0x7F80, format(7, 127)), bits>>31<<7 | nearest(x, 0x7E, format(3, 7))
}

func TestCastsRoundToNearestEven(t *testing.T) {
	var in []uint32
	for high := range uint32(1 << 16) {
		in = append(in, high<<16, high<<16|1, high<<16|0x8000, high<<16|0xFFFF)
	}
	want := make([]uint32, len(in))
	for i, bits := range in {
		bf16, e4m3 := narrow(bits)
		want[i&^1] |= bf16 << (i % 2 * 16)
		want[i|1] |= e4m3 << (i % 2 * 8)
	}
	eachTarget(t, func(t *testing.T, r *rig, m driver.Module) {
		data := r.upload(in)
		check(t, r.Launch(must(r.Function(m, "cast")), 1, 256, 0, r.stream, params{data, data, uint32(len(in)), 0}.bytes()))
		for i, got := range r.download(data, len(in)) {
			if got != want[i] {
				t.Fatalf("%#x and %#x give %#x, want %#x", in[i&^1], in[i|1], got, want[i])
			}
		}
	})
}

// collected returns what the kernel collect stores for one thread.
func collected(in []uint32, thread int) []uint32 {
	bit := map[bool]uint32{true: 1}
	lane, warp := thread%32, in[thread&^31:][:32]
	var odd, total, ballot, matches, sum, union uint32
	for _, v := range in {
		odd, total = odd+v&1, total+v
	}
	for i, v := range warp {
		ballot, matches = ballot|v&1<<i, matches|bit[v == warp[lane]]<<i
		sum, union = sum+v, union|v
	}
	up, down := lane, lane
	if lane >= 3 {
		up -= 3
	}
	if lane%8 < 6 {
		down += 2
	}
	inBlock, inWarp := bit[slices.Contains(in, 7)], bit[slices.Contains(warp, 7)]
	return []uint32{odd, total, inBlock, 1 - inBlock, warp[5], warp[up], warp[lane^9], warp[down],
		ballot, inWarp, 1 - inWarp, matches, sum, slices.Min(warp) - 20, slices.Max(warp), union}
}

func TestCollectives(t *testing.T) {
	eachTarget(t, func(t *testing.T, r *rig, m driver.Module) {
		random := rand.New(rand.NewPCG(1, 2))
		for _, threads := range []int{32, 96, 1024} {
			in := make([]uint32, threads)
			for i := range in {
				in[i] = random.Uint32N(64)
			}
			out := r.upload(make([]uint32, 16*threads))
			check(t, r.Launch(must(r.Function(m, "collect")), 1, threads, 0, r.stream, params{out: out, in: r.upload(in)}.bytes()))
			results := r.download(out, 16*threads)
			for i := range in {
				if got, want := results[16*i:][:16], collected(in, i); !slices.Equal(got, want) {
					t.Fatalf("thread %d of %d got %v, want %v", i, threads, got, want)
				}
			}
		}
	})
}

// BenchmarkRelay moves 16 MiB through shared memory.
func BenchmarkRelay(b *testing.B) {
	const rows = 1 << 15
	r := newRig(b)
	relay, data := must(r.Function(r.module(9, hopperPTX), "relay")), r.upload(make([]uint32, 128*rows))
	b.SetBytes(512 * rows)
	for b.Loop() {
		check(b, r.Launch(relay, r.props.SMs, 256, 4096, r.stream, params{data, data, rows, 1}.bytes()))
		r.sync()
	}
}

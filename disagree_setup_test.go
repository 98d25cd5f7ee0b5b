package shunter_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"reflect"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/shunter-ep/shunter"
)

// everywhere runs f for three ranks at once, and returns their errors.
func everywhere(f func(rank int) error) []error {
	errs := make([]error, trioSize)
	var running sync.WaitGroup
	for rank := range errs {
		running.Go(func() { errs[rank] = f(rank) })
	}
	running.Wait()
	return errs
}

// allGathers returns an all-gather for each of three goroutines.
func allGathers() (gathers [trioSize]func(context.Context, []byte) ([][]byte, error)) {
	var mailbox [trioSize][trioSize]chan []byte
	for to := range gathers {
		for from := range gathers {
			mailbox[to][from] = make(chan []byte, 2)
		}
		gathers[to] = func(ctx context.Context, mine []byte) (all [][]byte, _ error) {
			for other := range mailbox {
				mailbox[other][to] <- mine
			}
			for _, inbox := range mailbox[to] {
				select {
				case message := <-inbox:
					all = append(all, message)
				case <-ctx.Done():
					return nil, ctx.Err()
				}
			}
			return all, nil
		}
	}
	return gathers
}

// An oddSetting is a value for one field of one rank's Config.
type oddSetting struct {
	value any
	// refusal is part of every rank's error, or empty if the group must work.
	refusal string
	// alone is set if the rank fails before it can tell the others, who then wait in vain.
	alone bool
}

func TestOneRankChangesASetting(t *testing.T) {
	needGPU(t)
	failing := func(context.Context, []byte) ([][]byte, error) { return nil, errors.New("no route") }
	settings := map[string][]oddSetting{
		"Rank":         {{value: 0, refusal: "was started as rank 0"}, {value: 3, refusal: "outside a group of 3", alone: true}},
		"Size":         {{value: 4, refusal: "for a group of 4", alone: true}},
		"Addr":         {{value: "unused:1"}},
		"Secret":       {{value: "unused"}},
		"AllGather":    {{value: failing, refusal: "no route", alone: true}},
		"Invitation":   {{value: "none", refusal: "the invitation is not whole", alone: true}},
		"Device":       {{value: shunter.CUDA, refusal: "SHUNTER_DEVICE"}, {value: "tpu", refusal: "SHUNTER_DEVICE", alone: true}},
		"Kernels":      {{value: "portable"}, {value: "hopper", refusal: "SHUNTER_KERNELS", alone: true}},
		"GPU":          {{value: new(5)}},
		"Heap":         {{value: int64(9 << 20), refusal: "SHUNTER_HEAP"}, {value: int64(0), refusal: "SHUNTER_HEAP"}},
		"Timeout":      {{value: time.Hour}},
		"Transport":    {{value: "auto", refusal: "SHUNTER_TRANSPORT"}},
		"RanksPerNode": {{value: 1, refusal: "ranks per node"}, {value: 0, refusal: "ranks per node"}},
		"Rails":        {{value: 3}},
		"SMs":          {{value: 1}},
		"Trace":        {{value: t.TempDir()}},
		"Metrics":      {{value: "off"}, {value: "no port", refusal: "SHUNTER_METRICS", alone: true}},
		"Logger":       {{value: slog.New(slog.DiscardHandler)}},
	}
	// The scenario has weights, and sums by expert, which the nodes round.
	s := scenario{seed: 1, tokens: [trioSize]int{5, 4, 3}, weighted: true, plan: shunter.PlanArgs{TopK: 2, Experts: trioExperts, Layout: shunter.ByExpert}}
	usual := shunter.Config{
		Size: trioSize, Device: shunter.CPU, Heap: 8 << 20, RanksPerNode: 2, Transport: "tcp", Timeout: time.Minute,
		Trace: "off", Logger: slog.New(slog.DiscardHandler),
	}
	want := playAll(t, newTrio(t, join(t, usual)), s, nil)
	r := rand.New(rand.NewPCG(1, 0))
	for field := range reflect.TypeFor[shunter.Config]().Fields() {
		if settings[field.Name] == nil {
			t.Errorf("teach this test to change Config.%s", field.Name)
		}
		for i, setting := range settings[field.Name] {
			odd := 1 + r.IntN(trioSize-1)
			t.Run(fmt.Sprint(field.Name, " ", i), func(t *testing.T) {
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				groups, gathers := make([]*shunter.Group, trioSize), allGathers()
				errs := everywhere(func(rank int) (err error) {
					c := usual
					if c.Rank, c.AllGather = rank, gathers[rank]; rank == odd {
						fieldsOf(&c)[field.Name].Set(reflect.ValueOf(setting.value))
					}
					if groups[rank], err = shunter.Join(ctx, c); err == nil {
						t.Cleanup(func() { check(groups[rank].Close()) })
					} else if rank == odd && setting.alone {
						cancel()
					}
					return err
				})
				for rank, err := range errs {
					switch {
					case setting.refusal == "" && err != nil:
						t.Fatalf("rank %d: %v", rank, err)
					case setting.alone && rank != odd:
						wantError(t, err, "")
					case setting.refusal != "":
						wantError(t, err, setting.refusal)
					}
				}
				if setting.refusal == "" {
					if wrong := differences(playAll(t, newTrio(t, groups), s, nil), want); wrong != nil {
						t.Errorf("these are wrong: %v", wrong)
					}
				}
			})
		}
	}
}

func TestOneRankChangesAnArgumentOfAnotherCollective(t *testing.T) {
	type call func(ctx context.Context, p *player, odd bool) error
	// either returns the usual value, or the odd rank's.
	either := func(odd bool, usual, other int) int { return map[bool]int{false: usual, true: other}[odd] }
	table := func(change func(*shunter.Placement), odd bool) *shunter.Placement {
		p := &shunter.Placement{Experts: 5, Ranks: [][]int{{0, 1}, {2, 3}, {4, 0}}}
		if odd {
			change(p)
		}
		return p
	}
	tables := map[string]func(*shunter.Placement){
		"Experts": func(p *shunter.Placement) { p.Experts, p.Ranks[2][1] = 6, 5 },
		"Ranks":   func(p *shunter.Placement) { slices.Reverse(p.Ranks[1]) },
		"Shares":  func(p *shunter.Placement) { p.Shares = [][]int{{3, 1}, {1, 1}, {1, 1}} },
	}
	refused := map[string]call{
		"AllocShared bytes": func(ctx context.Context, p *player, odd bool) error {
			return errOf(p.AllocShared(ctx, either(odd, 64, -1)))
		},
		"Free buffer": func(ctx context.Context, p *player, odd bool) error { return p.shared[either(odd, 0, 1)].Free(ctx) },
		"NewPlacer seats": func(ctx context.Context, p *player, odd bool) error {
			return errOf(p.NewPlacer(ctx, table(nil, false), either(odd, 2, 3)))
		},
		"Swap placer": func(ctx context.Context, p *player, odd bool) error {
			return p.placers[either(odd, 0, 1)].Swap(ctx, p.placers[0].Placement())
		},
	}
	for field := range reflect.TypeFor[shunter.Placement]().Fields() {
		change := tables[field.Name]
		if change == nil {
			t.Fatalf("teach this test to change Placement.%s", field.Name)
		}
		refused["NewPlacer "+field.Name] = func(ctx context.Context, p *player, odd bool) error {
			return errOf(p.NewPlacer(ctx, table(change, odd), 0))
		}
		refused["Swap "+field.Name] = func(ctx context.Context, p *player, odd bool) error {
			return must(p.NewPlacer(ctx, table(nil, false), 0)).Swap(ctx, table(change, odd))
		}
	}
	s := scenario{seed: 1, tokens: [trioSize]int{5, 4, 3}, shared: true, placed: true, plan: shunter.PlanArgs{TopK: 2}}
	for name, call := range refused {
		t.Run(name, func(t *testing.T) {
			players := newTrio(t, join(t, shunter.Config{Size: trioSize, Device: shunter.CPU}))
			want := playAll(t, players, s, nil)
			for odd := range players {
				for rank, err := range everywhere(func(rank int) error { return call(t.Context(), players[rank], rank == odd) }) {
					if !errors.Is(err, shunter.ErrRefused) {
						t.Fatalf("rank %d is odd, and rank %d got %v", odd, rank, err)
					}
				}
				// A refusal changes nothing, so the shared buffers and the placer still work.
				if wrong := differences(playAll(t, players, s, nil), want); wrong != nil {
					t.Fatalf("afterwards these are wrong: %v", wrong)
				}
			}
		})
	}
}

func TestOneRankNamesOtherRanksInARecovery(t *testing.T) {
	for _, named := range [][]int{nil, {2}, {1, 2}, {0, 2}} {
		t.Run(fmt.Sprint(named), func(t *testing.T) {
			t.Parallel()
			groups := join(t, shunter.Config{Size: trioSize, Device: shunter.CPU, Timeout: 2 * time.Second})
			errs := everywhere(func(rank int) error {
				if rank == 2 {
					return groups[rank].Recover(t.Context(), named...)
				}
				return groups[rank].Recover(t.Context(), 0, 1, 2)
			})
			// A rank that goes on must have the same company as each rank that it counts on.
			for rank, g := range groups {
				for other := range groups {
					if errs[rank] == nil && !slices.Contains(g.Lost(), other) && (errs[other] != nil || !slices.Equal(g.Lost(), groups[other].Lost())) {
						t.Errorf("rank %d goes on without %v, but rank %d without %v, with the error %v", rank, g.Lost(), other, groups[other].Lost(), errs[other])
					}
				}
			}
		})
	}
}

// A method that takes a context may wait for other ranks, and so needs a test above.
func TestEveryCollectiveHasATestOfDisagreement(t *testing.T) {
	tested := []string{"Plan", "Dispatch", "StartDispatch", "Combine", "StartCombine", "AllocShared", "Free", "NewPlacer", "Swap", "Recover"}
	local := []string{"Sync", "Finish", "Place", "ReadMap"}
	for _, receiver := range []any{new(shunter.Group), new(shunter.Plan), new(shunter.Placer), shunter.Buffer{}, shunter.Pending{}} {
		for method := range reflect.TypeOf(receiver).Methods() {
			waits := method.Type.NumIn() > 1 && method.Type.In(1) == reflect.TypeFor[context.Context]()
			if waits && !slices.Contains(slices.Concat(tested, local), method.Name) {
				t.Errorf("no test gives one rank other arguments for %T.%s", receiver, method.Name)
			}
		}
	}
}

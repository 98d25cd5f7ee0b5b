package main

import (
	"errors"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/device/cuda/emulator"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// countOf returns a count of tokens that each choose one of two experts.
func countOf(t *testing.T, number int64, ids ...int64) mem.Ptr[int64] {
	t.Helper()
	at := alloc(t, number)
	if err := findGroup(number).Write(at, mem.Bytes(ids)); err != nil {
		t.Fatal(err)
	}
	return block(t, number, "COUNT", map[string]int64{
		"queue_stream": int64(findGroup(number).Queue().Stream),
		"shape_tokens": int64(len(ids)), "shape_top_k": 1, "shape_experts": 2,
		"routing_ids_addr": int64(at), "routing_ids_bytes": pieceBytes,
		"send_table_addr": int64(alloc(t, number)), "send_table_bytes": pieceBytes,
		"expert_rows_addr": int64(onHost(t, 1)), "expert_rows_bytes": 4,
	})
}

// inBackground makes a call on another thread than Python's main one.
func inBackground(call mem.Ptr[int64]) <-chan int64 {
	status := make(chan int64, 1)
	go func() { status <- callDirectly(call) }()
	return status
}

func ended(status int64) int64 {
	for status == statusPending {
		status = mainThreadCall().resume()
	}
	return status
}

func wantRows(t *testing.T, call mem.Ptr[int64], status int64, want int32) {
	t.Helper()
	if status < 0 {
		t.Fatal(takeFailure(status))
	}
	if rows := *mem.At[int32](mem.Addr(*word(call, "expert_rows_addr"))); status != 1 || rows != want || *word(call, "size_rows") != int64(want) {
		t.Errorf("%d experts have %d rows of %d, and not %d", status, rows, *word(call, "size_rows"), want)
	}
}

// onEachDevice runs a test with the counts of two ranks, which have cores to spin on.
func onEachDevice(t *testing.T, test func(t *testing.T, mine, theirs mem.Ptr[int64])) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	for _, device := range []string{"cpu", "cuda"} {
		t.Run(device, func(t *testing.T) {
			if device == "cuda" {
				err := emulator.Provide()
				testenv.Need(t, err == nil, fmt.Sprint("neither a GPU nor its emulator: ", err))
			}
			numbers := groupsOn(t, device, 2)
			test(t, countOf(t, numbers[0], 0, 1, 0), countOf(t, numbers[1], 0, 1))
		})
	}
}

func TestTheMainThreadGetsItsCountsHoweverLateTheOtherRankIs(t *testing.T) {
	onEachDevice(t, func(t *testing.T, mine, theirs mem.Ptr[int64]) {
		for _, late := range []bool{false, true, false} {
			var status int64
			if late {
				if status = mainThreadCall().begin(mine); status != statusPending {
					t.Fatalf("a count without the other rank gave %d", status)
				}
			}
			other := inBackground(theirs)
			if !late {
				status = mainThreadCall().begin(mine)
			}
			wantRows(t, mine, ended(status), 3)
			wantRows(t, theirs, <-other, 2)
		}
	})
}

func TestACountOfAnUnusableShapeFailsOnAllRanks(t *testing.T) {
	onEachDevice(t, func(t *testing.T, mine, theirs mem.Ptr[int64]) {
		*word(mine, "shape_top_k") = -1
		other := inBackground(theirs)
		for _, status := range []int64{ended(mainThreadCall().begin(mine)), <-other} {
			if err := takeFailure(status); err == nil || errors.Is(err, engine.ErrBroken) || !strings.Contains(err.Error(), "top-k is -1") {
				t.Errorf("the count gave %v", err)
			}
		}
		*word(mine, "shape_top_k") = 1
		other = inBackground(theirs)
		wantRows(t, mine, ended(mainThreadCall().begin(mine)), 3)
		wantRows(t, theirs, <-other, 2)
	})
}

func TestAnAbandonedCountBreaksTheGroup(t *testing.T) {
	onEachDevice(t, func(t *testing.T, mine, _ mem.Ptr[int64]) {
		if status := mainThreadCall().begin(mine); status != statusPending {
			t.Fatalf("a count without the other rank gave %d", status)
		}
		mainThreadCall().abandon()
		err := takeFailure(ended(mainThreadCall().begin(mine)))
		if f := describe(err); !errors.Is(err, errInterrupted) || f.Kind != "broken" || !slices.Equal(f.Ranks, []int{1}) {
			t.Errorf("the next count gave %+v", f)
		}
	})
}

func TestClosingAGroupEndsItsCount(t *testing.T) {
	onEachDevice(t, func(t *testing.T, mine, _ mem.Ptr[int64]) {
		status := mainThreadCall().begin(mine)
		if err := closeGroup(*word(mine, "group")); err != nil {
			t.Error(err)
		}
		if status = ended(status); status >= 0 || takeFailure(status) == nil {
			t.Errorf("the count gave %d", status)
		}
	})
}

package main

import (
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// localGroups returns the numbers of all ranks of a group on the CPU.
func localGroups(t *testing.T, size int) []int64 {
	t.Helper()
	ranks, err := engine.JoinLocal(t.Context(), engine.Settings{Size: size, Device: "cpu", Heap: 1, RaiseHeap: true})
	if err != nil {
		t.Fatal(err)
	}
	var numbers []int64
	for _, rank := range ranks {
		number := lastNumber.Add(1)
		swapGroup(number, newGroup(rank))
		numbers = append(numbers, number)
		t.Cleanup(func() { _ = closeGroup(number) })
	}
	return numbers
}

// block returns a call in memory that the group owns.
func block(t *testing.T, number int64, operation string, fields map[string]int64) mem.Ptr[int64] {
	t.Helper()
	paths, words := []string{"Group"}, []int64{0, number}
	for path, value := range fields {
		paths, words = append(paths, path), append(words, value)
	}
	form, err := defineForm(operation, paths)
	if err != nil {
		t.Fatal(err)
	}
	words[0] = int64(form)
	at := mem.Ptr[int64](alloc(t, number))
	copy(at.Slice(len(words)), words)
	return at
}

const pieceBytes = 1 << 16

func alloc(t *testing.T, number int64) mem.Addr {
	t.Helper()
	span, err := findGroup(number).Alloc(pieceBytes)
	if err != nil {
		t.Fatal(err)
	}
	return span.Addr
}

// splitDispatch returns a call that sends one token, whose row is the number 42,
// to an expert. It also returns where the row arrives.
func splitDispatch(t *testing.T, number, expert int64) (mem.Ptr[int64], *int64) {
	fields := map[string]int64{
		"Shape.Tokens": 1, "Shape.TopK": 1, "Shape.Experts": 2, "Shape.Capacity": 1, "Shape.Cap": 1,
		"Dispatch.Route": 1, "Dispatch.RowBytes": 8, "Dispatch.Split": 1,
	}
	for _, name := range []string{"SendTable", "RecvTable", "Dispatch.Routing.IDs", "Dispatch.In", "Dispatch.Out"} {
		fields[name+".Addr"], fields[name+".Bytes"] = int64(alloc(t, number)), pieceBytes
	}
	word := func(name string) *int64 { return mem.At[int64](mem.Addr(fields[name+".Addr"])) }
	*word("Dispatch.Routing.IDs"), *word("Dispatch.In") = expert, 42
	return block(t, number, "dispatch", fields), word("Dispatch.Out")
}

func TestFormsReachOnlyNumbers(t *testing.T) {
	for _, path := range []string{"", "SendTable", "SendTable.Size", "plan.SendTable.Addr", "Dispatch.Shared", "Combine.Biases.2.Addr", "Combine.Biases.!.Addr", "Group.Addr"} {
		if _, err := defineForm("dispatch", []string{path}); err == nil {
			t.Errorf("a form may set %q", path)
		}
	}
	at := block(t, localGroups(t, 1)[0], "combine", map[string]int64{"Combine.Biases.1.Bytes": 1 << 40, "Combine.SumsWeights": 256, "Size.Arrivals": -3})
	a := spareArguments.Get().(*arguments)
	a.Serial = 9
	a.read(at)
	want := engine.Combine{Biases: [2]mem.Span{1: {Bytes: 1 << 40}}, SumsWeights: true}
	if a.Combine != want || a.Size != (layout.Summary{Arrivals: -3}) || a.Serial != 0 {
		t.Errorf("read %+v", a)
	}
}

func TestACallAllocatesNothing(t *testing.T) {
	number := localGroups(t, 1)[0]
	send, arrived := splitDispatch(t, number, 1)
	receive := block(t, number, "receive", map[string]int64{"Serial": 0})
	allocations := testing.AllocsPerRun(200, func() {
		*receive.At(2) = callHere(send)
		if status := errands().begin(receive); status < 0 {
			t.Fatal(status, takeFailure(status))
		}
	})
	// The race detector makes a pool drop some of its values, but fewer than one for each run.
	if allocations != 0 || *arrived != 42 {
		t.Errorf("%v allocations for each call, and the row is %d", allocations, *arrived)
	}
}

func TestAnAbandonedWaitBreaksTheGroup(t *testing.T) {
	number := localGroups(t, 2)[0]
	send, _ := splitDispatch(t, number, 1)
	receive := block(t, number, "receive", map[string]int64{"Serial": callHere(send)})
	if first, second := errands().begin(receive), errands().resume(); first != statusPending || second != statusPending {
		t.Fatalf("a wait for an absent rank gave %d and %d", first, second)
	}
	errands().abandon()
	err := takeFailure(errands().begin(send))
	if f := describe(err); !errors.Is(err, errInterrupted) || f.Kind != "broken" || !slices.Equal(f.Ranks, []int{1}) {
		t.Errorf("the next call gave %+v", f)
	}
	if findGroup(number).untold() {
		t.Error("the failure still counts as uncollected")
	}
}

func TestControlReportsBadRequests(t *testing.T) {
	for request, want := range map[string]string{
		`{`:                               "JSON",
		`{"Verb": "sing"}`:                `no request "sing"`,
		`{"Verb": "facts", "Number": -4}`: "closed",
		`{"Verb": "advance"}`:             "no such set-up",
		`{"Verb": "settings", "Environment": {"SHUNTER_HEAP": "lots"}}`: "SHUNTER_HEAP",
	} {
		var answer response
		if err := json.Unmarshal(control([]byte(request)), &answer); err != nil {
			t.Fatal(err)
		}
		if answer.Failure == nil || !strings.Contains(answer.Failure.Message, want) {
			t.Errorf("%s gave %+v, want a failure with %q", request, answer.Failure, want)
		}
	}
}

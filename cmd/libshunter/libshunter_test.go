package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"runtime"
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
	return groupsOn(t, "cpu", size)
}

func groupsOn(t *testing.T, device string, size int) []int64 {
	t.Helper()
	ranks, err := engine.JoinLocal(t.Context(), engine.Settings{Size: size, Device: device, Heap: 1, RaiseHeap: true})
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

// onHost returns zeroed words that last until the test ends.
func onHost(t *testing.T, words int) mem.Addr {
	memory := make([]int64, words)
	t.Cleanup(func() { runtime.KeepAlive(memory) })
	return mem.AddrOf(&memory[0])
}

// block returns a call.
func block(t *testing.T, number int64, operation string, values map[string]int64) mem.Ptr[int64] {
	t.Helper()
	at := mem.Ptr[int64](onHost(t, len(fields)))
	for index, op := range operations {
		if op.name == operation {
			*word(at, "operation") = int64(index)
		}
	}
	*word(at, "group") = number
	for name, value := range values {
		*word(at, name) = value
	}
	return at
}

// word returns the field of a block that has that name. It panics if there is none.
func word(block mem.Ptr[int64], name string) *int64 {
	return &block.Slice(len(fields))[slices.Index(fieldNames, name)]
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
	values := map[string]int64{
		"shape_tokens": 1, "shape_top_k": 1, "shape_experts": 2, "shape_capacity": 1, "shape_cap": 1,
		"dispatch_route": 1, "dispatch_row_bytes": 8, "dispatch_split": 1,
	}
	for _, name := range []string{"send_table", "recv_table", "dispatch_routing_ids", "dispatch_in", "dispatch_out"} {
		values[name+"_addr"], values[name+"_bytes"] = int64(alloc(t, number)), pieceBytes
	}
	first := func(name string) *int64 { return mem.At[int64](mem.Addr(values[name+"_addr"])) }
	*first("dispatch_routing_ids"), *first("dispatch_in") = expert, 42
	return block(t, number, "DISPATCH", values), first("dispatch_out")
}

func TestThePythonModuleIsCurrent(t *testing.T) {
	committed, err := os.ReadFile("../../python/shunter/_abi.py")
	if err != nil || !bytes.Equal(committed, pythonModule()) {
		t.Errorf("python/shunter/_abi.py is out of date (%v); run go generate ./cmd/libshunter", err)
	}
}

func TestABlockReachesOnlyExportedNumbers(t *testing.T) {
	for _, name := range []string{"block", "send_table", "plan_send_table_addr", "dispatch_shared", "combine_biases_2_addr"} {
		if slices.Contains(fieldNames, name) {
			t.Errorf("a block may set %q", name)
		}
	}
	if distinct := slices.Compact(slices.Sorted(slices.Values(fieldNames))); len(distinct) != len(fieldNames) {
		t.Errorf("two fields have the same name among %v", fieldNames)
	}
	at := block(t, localGroups(t, 1)[0], "COMBINE", map[string]int64{"combine_biases_1_bytes": 1 << 40, "combine_sums_weights": 256, "size_arrivals": -3})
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
	receive := block(t, number, "RECEIVE", nil)
	serial := word(receive, "serial")
	allocations := testing.AllocsPerRun(200, func() {
		*serial = callDirectly(send)
		if status := mainThreadCall().begin(receive); status < 0 {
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
	receive := block(t, number, "RECEIVE", map[string]int64{"serial": callDirectly(send)})
	if first, second := mainThreadCall().begin(receive), mainThreadCall().resume(); first != statusPending || second != statusPending {
		t.Fatalf("a wait for an absent rank gave %d and %d", first, second)
	}
	mainThreadCall().abandon()
	err := takeFailure(mainThreadCall().begin(send))
	if f := describe(err); !errors.Is(err, errInterrupted) || f.Kind != "broken" || !slices.Equal(f.Ranks, []int{1}) {
		t.Errorf("the next call gave %+v", f)
	}
	if findGroup(number).hasUnreported() {
		t.Error("the failure still counts as uncollected")
	}
}

func TestControlReportsBadRequests(t *testing.T) {
	for request, want := range map[string]string{
		`{`:                              "JSON",
		`{"Verb": "sing"}`:               `no request "sing"`,
		`{"Verb": "info", "Number": -4}`: "closed",
		`{"Verb": "experts", "Size": 0}`: "the number of ranks is 0",
		fmt.Sprintf(`{"Verb": "pace", "Number": %d, "LinkRate": 1e9}`, localGroups(t, 1)[0]): "only a GPU's link",
		`{"Verb": "advance"}`: "no such set-up",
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

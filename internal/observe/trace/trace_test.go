package trace

import (
	"bytes"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// sample is of a real rank. It must stay as it is, and every release must read it.
func sample(t testing.TB) []byte {
	text, err := os.ReadFile("testdata/version1.trace")
	if err != nil {
		t.Fatal(err)
	}
	return text
}

func read(t *testing.T, text []byte) *Trace {
	t.Helper()
	trace, err := Read(bytes.NewReader(text))
	if err != nil {
		t.Fatal(err)
	}
	return trace
}

func TestVersion1IsReadAndWrittenUnchanged(t *testing.T) {
	trace := read(t, sample(t))
	dispatch := trace.Round(1)
	if trace.CutShort || trace.Rank != 0 || len(trace.Hosts) != 4 || trace.Failure.Cause != "absent" || len(trace.Rails) != 2 ||
		dispatch.Kind != "dispatch" || dispatch.Load.Experts != 32 || len(dispatch.Sent) == 0 || len(dispatch.Lags) != 1 || !dispatch.Steps[0].Sends() {
		t.Errorf("read %+v", trace)
	}
	dir := filepath.Join(t.TempDir(), "new")
	path, err := trace.Save(dir)
	if err != nil {
		t.Fatal(err)
	}
	written, _ := os.ReadFile(path)
	if files, _ := os.ReadDir(dir); len(files) != 1 || !bytes.Equal(written, sample(t)) {
		t.Errorf("%d files were written, with:\n%s", len(files), written)
	}
}

func TestAFileCutAnywhereKeepsItsNewestRounds(t *testing.T) {
	text := sample(t)
	whole, header := read(t, text), bytes.IndexByte(text, '\n')
	for end := range len(text) - 1 {
		part, err := Read(bytes.NewReader(text[:end]))
		if (err == nil) != (end >= header) {
			t.Fatalf("%d bytes gave the error %v", end, err)
		}
		if err != nil {
			continue
		}
		kept := bytes.Count(text[:bytes.LastIndexByte(text[:end+1], '\n')+1], []byte(`{"round"`))
		if !part.CutShort || len(part.Rounds) != kept || kept > 0 && !reflect.DeepEqual(part.Rounds, whole.Rounds[len(whole.Rounds)-kept:]) {
			t.Fatalf("%d bytes with %d whole rounds gave %+v", end, kept, part)
		}
	}
}

func TestDamagedAndUnknownLinesAreSkipped(t *testing.T) {
	header, rest, _ := strings.Cut(string(sample(t)), "\n")
	whole := read(t, sample(t))
	for line, damaged := range map[string]bool{
		`{"weather":"fine"}`:                           false,
		"\x00\x00\x00":                                 true,
		`{"received":[1]}`:                             true,
		`{"rail":{"peer":4}}`:                          true,
		`{"round":{"steps":[]}}`:                       true,
		`{"round":{"steps":[{"last":-1}]}}`:            true,
		`{"round":{"steps":[{"ns":-1}]}}`:              true,
		`{"round":{"steps":[{}],"sent":[{"peer":9}]}}`: true,
		`{"round":{"steps":[{}],"lags":[{"peer":9}]}}`: true,
		`{"round":{"steps":[{}],"load":{"experts":2,"first":1,"rows":[1,2]}}}`: true,
	} {
		got := read(t, []byte(header+"\n"+line+"\n"+rest))
		if whole.CutShort = damaged; !reflect.DeepEqual(got, whole) {
			t.Errorf("with the line %q it read %+v", line, got)
		}
	}
	for _, change := range [][2]string{{`"rank":0`, `"rank":4`}, {`"nodes":[`, `"nodes":[0,`}, {`"ranks":[`, `"ranks":[7,`}} {
		if _, err := Read(strings.NewReader(strings.Replace(header, change[0], change[1], 1))); err == nil {
			t.Errorf("a header with %s was read", change[1])
		}
	}
}

func TestARingThatHasWrappedGivesItsLatestRounds(t *testing.T) {
	ring, first, rounds := new(layout.Recorder), ^layout.Round(2500), 3000
	now := int64(1)
	put := func(n layout.Round, op layout.Op) {
		*ring.Stamp(n, int(op)) = layout.Stamp{BeginNs: now, EndNs: now + 5, Kind: layout.KindDispatch, Awaited: -1, Round: n}
		now += 10
	}
	for i := range rounds {
		// Only the early rounds route, and their stamps stay in the ring.
		if i < 1500 {
			put(first+layout.Round(i), layout.OpRoute)
		}
		put(first+layout.Round(i), layout.OpPack)
		put(first+layout.Round(i), layout.OpWait)
	}
	// The next send is half written.
	next := first + layout.Round(rounds)
	ring.Stamp(next, int(layout.OpPack)).Round = next
	trace := Trace{Header: Header{Hosts: []string{"a"}}}
	trace.Take(ring)
	if n := len(trace.Rounds); n < keptRounds-layout.Slots || trace.Rounds[n-1].Number != uint32(next-1) {
		t.Fatalf("%d rounds were taken, up to %+v", n, trace.Rounds[n-1])
	}
	for i, round := range trace.Rounds {
		want := []Step{{Name: Pack, BeginNs: 20 * int64(i), Ns: 5}, {Name: Wait, BeginNs: 20*int64(i) + 10, Ns: 5}}
		if !reflect.DeepEqual(round.Steps, want) || trace.Round(round.Number) != &trace.Rounds[i] {
			t.Fatalf("round %d is %+v", i, round)
		}
	}
}

func TestLoadsOutlastManyCombines(t *testing.T) {
	ring := new(layout.Recorder)
	for n := range layout.Round(3000) {
		op, kind := layout.OpSum, layout.KindCombine
		if n < 20 {
			op, kind, ring.Load(n)[1] = layout.OpDeliver, layout.KindDispatch, int32(n)
		}
		*ring.Stamp(n, int(op)) = layout.Stamp{BeginNs: int64(n) + 1, EndNs: int64(n) + 2, Kind: kind, Experts: 4, Awaited: -1, Round: n}
	}
	taken := Trace{Header: Header{Rank: 1, Hosts: []string{"a", "a"}, Nodes: []int{0, 0}}}
	taken.Take(ring)
	var file bytes.Buffer
	if err := taken.Write(&file); err != nil {
		t.Fatal(err)
	}
	if loads := read(t, file.Bytes()).Loads(); len(loads) != enoughLoads || !reflect.DeepEqual(loads[0], Load{Experts: 4, First: 2, Rows: []int32{0, 19}}) {
		t.Errorf("the loads are %v", loads)
	}
}

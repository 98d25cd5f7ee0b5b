package placementfile

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/shunter-ep/shunter/internal/protocol/placement"
)

const sample = "testdata/version1.json"

var sampleTable = &placement.Table{Experts: 6, Ranks: [][]int{{0, 1}, {2, 0}, {3, 4, 5}, {0}}, Shares: [][]int{{1, 1}, {1, 1}, {1, 1, 1}, {2}}}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestVersion1IsReadHoweverItWasSaved(t *testing.T) {
	text := string(must(os.ReadFile(sample)))
	if got := string(sampleTable.Encode()); got != text {
		t.Errorf("the table is written as %s", got)
	}
	for name, saved := range map[string]string{
		"as committed": text,
		"Notepad":      "\uFEFF" + strings.ReplaceAll(text, "\n", "\r\n"),
		"PowerShell":   must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)),
		"floats":       strings.ReplaceAll(text, "2", "2.0"),
	} {
		path := filepath.Join(t.TempDir(), "table")
		check(t, os.WriteFile(path, []byte(saved), 0o600))
		if got, err := Read(path); !reflect.DeepEqual(got, sampleTable) {
			t.Errorf("%s: got %v and %v", name, got, err)
		}
	}
}

func TestAReaderNeverSeesPartOfATable(t *testing.T) {
	folder := t.TempDir()
	path, link := filepath.Join(folder, "table"), filepath.Join(folder, "link")
	check(t, Write(path, sampleTable))
	check(t, os.Symlink(path, link))
	var done atomic.Bool
	var reader sync.WaitGroup
	reader.Go(func() {
		for !done.Load() {
			if _, err := Read(path); err != nil {
				t.Error(err)
				return
			}
		}
	})
	for experts := 1000; experts <= 1020; experts++ {
		if err := Write(link, placement.Default(experts, 8)); err != nil {
			t.Error(err)
		}
	}
	done.Store(true)
	reader.Wait()
	if Write(path, &placement.Table{Experts: 2, Ranks: [][]int{{0}}}) == nil {
		t.Error("a table with an expert on no rank was written")
	}
	if got, files := must(Read(path)), must(os.ReadDir(folder)); got.Experts != 1020 || len(files) != 2 {
		t.Errorf("the table has %d experts, and the folder has %v", got.Experts, files)
	}
}

func TestVersion2HasATableForEachLayer(t *testing.T) {
	const path = "testdata/version2.json"
	want := &placement.Model{Layers: []placement.Layer{
		{ID: 3, Table: &placement.Table{Experts: 3, Ranks: [][]int{{0, 1}, {2, 0}}, Shares: [][]int{{3, 1}, {1, 1}}}},
		{ID: 4, Table: &placement.Table{Experts: 3, Ranks: [][]int{{2}, {0, 1}}}},
	}}
	if got := must(ReadModel(path, 0)); !reflect.DeepEqual(got, want) || string(want.Encode()) != string(must(os.ReadFile(path))) {
		t.Errorf("got %v, and wrote %s", got, want.Encode())
	}
	if _, err := Read(path); err == nil || !strings.Contains(err.Error(), "it has 2 layers") {
		t.Errorf("reading it as one table gave %v", err)
	}
	if layer, found := must(ReadModel(sample, 0)).Find(7); !found || !reflect.DeepEqual(layer.Table, sampleTable) {
		t.Errorf("version 1 has %v for a layer", layer)
	}
}

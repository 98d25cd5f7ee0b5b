package shunter_test

import (
	_ "embed"
	"os"
	"path/filepath"
	"reflect"
	"testing"

	"github.com/shunter-ep/shunter"
)

// The GPU suite runs this test without a checkout.
//
//go:embed internal/placementfile/testdata/version2.json
var version2 []byte

func TestReadPlacementsGivesEachLayersTable(t *testing.T) {
	path := filepath.Join(t.TempDir(), "tables.json")
	if err := os.WriteFile(path, version2, 0o600); err != nil {
		t.Fatal(err)
	}
	tables, err := shunter.ReadPlacements(path, 0)
	if want := (&shunter.Placement{Experts: 3, Ranks: [][]int{{2}, {0, 1}}}); len(tables) != 2 || !reflect.DeepEqual(tables[4], want) {
		t.Errorf("got %v and %v", tables, err)
	}
}

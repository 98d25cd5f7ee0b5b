package shunter_test

import (
	"reflect"
	"testing"

	"github.com/shunter-ep/shunter"
)

func TestReadPlacementsGivesEachLayersTable(t *testing.T) {
	tables, err := shunter.ReadPlacements("internal/placementfile/testdata/version2.json", 0)
	if want := (&shunter.Placement{Experts: 3, Ranks: [][]int{{2}, {0, 1}}}); len(tables) != 2 || !reflect.DeepEqual(tables[4], want) {
		t.Errorf("got %v and %v", tables, err)
	}
}

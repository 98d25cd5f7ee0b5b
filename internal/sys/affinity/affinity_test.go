package affinity

import (
	"runtime"
	"slices"
	"testing"
)

func TestParseList(t *testing.T) {
	for list, want := range map[string][]int{"0-2,8,10-11": {0, 1, 2, 8, 10, 11}, "5": {5}, "": nil, "0-x": nil, "0-99999999": nil} {
		if got := ParseList(list); !slices.Equal(got, want) {
			t.Errorf("%q gave %v", list, got)
		}
	}
}

func TestBindNarrowsButNeverWidens(t *testing.T) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	all := Allowed()
	if len(all) < 2 {
		t.Skip("binding needs two cores on Linux")
	}
	unbind := Bind([]int{all[1], mostCores})
	for _, cores := range [][]int{nil, all, all[:1]} {
		undo := Bind(cores)
		if got := Allowed(); !slices.Equal(got, all[1:2]) {
			t.Errorf("a thread on core %d that is bound to %v may use %v", all[1], cores, got)
		}
		undo()
	}
	if unbind(); !slices.Equal(Allowed(), all) {
		t.Errorf("the cores %v have become %v", all, Allowed())
	}
}

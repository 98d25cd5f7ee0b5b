package cuda

import (
	"math"
	"testing"
)

func TestRanksOfAProcessShareTheSMsUnlessTheyAsk(t *testing.T) {
	for _, test := range []struct {
		sms, sharers, asked, want int
		whole                     bool
	}{
		{132, 0, 0, 131, true},
		{132, 1, 0, 131, true},
		{132, 2, 0, 131, true},
		{132, 4, 0, 66, true},
		{132, 8, 0, 33, true},
		{1, 32, 0, 1, true},
		{132, 8, 16, 16, false},
		{132, 8, 64, 64, false},
		{132, 8, 131, 131, true},
		{132, 8, math.MaxInt32, 131, true},
	} {
		if got, whole := allot(test.sms, test.sharers, test.asked); got != test.want || whole != test.whole {
			t.Errorf("%+v: got %d, %v", test, got, whole)
		}
	}
}

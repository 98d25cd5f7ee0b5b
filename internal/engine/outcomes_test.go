package engine

import (
	"errors"
	"testing"
)

func TestAFailedCallIsNeverTakenForASoundOne(t *testing.T) {
	var o outcomes
	refusal := errors.New("refused")
	const last = 2 * (mostOutcomes + 10)
	for serial := uint64(2); serial <= last; serial += 2 {
		o.keep(serial, serial, refusal)
		o.keep(serial, serial, refusal)
	}
	if len(o.failed) != mostOutcomes {
		t.Errorf("%d failures are kept", len(o.failed))
	}
	for serial := uint64(1); serial <= last+1; serial++ {
		switch err := o.of(serial); {
		case serial <= 20:
			wantError(t, err, "no longer known")
		case errors.Is(err, refusal) != (serial%2 == 0), err != nil && serial%2 == 1:
			t.Errorf("call %d has the outcome %v", serial, err)
		}
	}
}

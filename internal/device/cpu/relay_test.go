package cpu

import (
	"testing"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

func TestTheProxyLeavesTheRelayOfAFailedCallAlone(t *testing.T) {
	d, err := Open("")
	if err != nil {
		t.Fatal(err)
	}
	defer d.Close()
	// The call has no plan, as if its caller had freed it, so a relay would crash.
	var c layout.Call
	const r = 3
	d.deferred.keep(&c, r)
	d.state.Broken = 1
	if err := d.Run(t.Context(), &c, []layout.Step{{Op: layout.OpRelay}}, device.Queue{}); err != nil {
		t.Fatal(err)
	}
	if d.Relay(r); d.deferred.takeBack(r) {
		t.Error("the proxy has run the relay")
	}
}

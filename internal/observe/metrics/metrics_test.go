package metrics

import (
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/shunter-ep/shunter/internal/observe/trace"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestAddressesAreOnLoopbackUnlessTheySayOtherwise(t *testing.T) {
	for text, want := range map[string]Address{
		"9464": {"127.0.0.1", 9464}, ":9464": {"127.0.0.1", 9464}, "0.0.0.0:80": {"0.0.0.0", 80}, "[::1]:0": {"::1", 0},
		"on": {}, "-1": {}, "65536": {}, "host": {}, "host:": {}, "a:b:1": {}, "http://a:1": {},
	} {
		if got, err := ParseAddress(text); got != want || (err == nil) == (want == Address{}) {
			t.Errorf("%q gave %v and %v", text, got, err)
		}
	}
}

func scrape(t *testing.T, bound string) string {
	t.Helper()
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get("http://" + bound + "/metrics")
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if err != nil || response.StatusCode != http.StatusOK {
		t.Fatal(response.Status, err, string(text))
	}
	return string(text)
}

func serve(t *testing.T, at Address, r Reading) (string, func()) {
	t.Helper()
	bound, stop, err := Serve(at, func() Reading { return r })
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(stop)
	return bound, stop
}

func TestRanksOfAProcessShareAServer(t *testing.T) {
	totals := &layout.Totals{}
	totals.Steps[layout.OpPack], totals.Steps[layout.OpReturn], totals.StepNs[layout.OpWait] = 3, 2, 1.5e9
	totals.AwaitedNs[1], totals.Received[1], totals.ExpertRows[2] = 2.5e8, 4096, 7
	totals.EarlyDelivers, totals.EarlySums = 3, 2
	at := Address{"127.0.0.1", 0}
	first, stop := serve(t, at, Reading{Group: "g", Ranks: 2, Totals: totals, Rails: []trace.Rail{{Peer: 1, Rail: 1, Bytes: 99, Failed: true}}})
	second, _ := serve(t, at, Reading{Group: "g", Rank: 1, Ranks: 2, Lost: 1, Broken: true})
	text := scrape(t, first)
	for _, line := range []string{
		`rounds_total{group="g",rank="0"} 5`, `step_seconds_total{group="g",rank="0",step="wait"} 1.5`,
		`awaited_seconds_total{group="g",peer="1",rank="0"} 0.25`, `received_bytes_total{group="g",peer="1",rank="0"} 4096`,
		`expert_rows_total{expert="2",group="g",rank="0"} 7`, `network_bytes_total{group="g",peer="1",rail="1",rank="0"} 99`,
		`rail_failed{group="g",peer="1",rail="1",rank="0"} 1`, `stalled{group="g",rank="0"} 0`, `broken{group="g",rank="1"} 1`,
		`lost_ranks{group="g",rank="1"} 1`,
		`early_waves_total{group="g",rank="0",step="deliver"} 3`, `early_waves_total{group="g",rank="0",step="sum"} 2`,
	} {
		if !strings.Contains(text, "\nshunter_"+line+"\n") {
			t.Errorf("%s is not in:\n%s", line, text)
		}
	}
	stop()
	if text := scrape(t, second); second != first || strings.Contains(text, `rank="0"`) || !strings.Contains(text, `rank="1"`) {
		t.Errorf("rank 0 has left %s, and %s has:\n%s", first, second, text)
	}
}

func TestAProcessTakesTheNextFreePort(t *testing.T) {
	// This stands for another process of the host.
	other, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer other.Close()
	taken := other.Addr().(*net.TCPAddr).Port
	bound, _ := serve(t, Address{"127.0.0.1", taken}, Reading{Group: "g"})
	if got, _ := ParseAddress(bound); got.Port <= taken || got.Port >= taken+ports || !strings.Contains(scrape(t, bound), "shunter_broken") {
		t.Errorf("with port %d taken it serves at %s", taken, bound)
	}
}

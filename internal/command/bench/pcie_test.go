package bench

import "testing"

func TestSlotsInHostMemoryAreComparedWithPCIe(t *testing.T) {
	needGPU(t)
	r := verified(t, small+"--device cuda", "SHUNTER_PEER_PATH=host")
	if r.PeerPath != "host" || r.PCIe == nil {
		t.Fatalf("the path is %q, and the rates of PCIe are %v", r.PeerPath, r.PCIe)
	}
	// A combine writes each row that travels once, and reads it once.
	want := float64(r.Combine.IdealPeerBytes) * (1/r.PCIe.ToHost + 1/r.PCIe.FromHost) / 1e3
	if got := *r.Combine.PCIeUs; want == 0 || got > 1.001*want || got < 0.999*want/float64(r.Ranks) || *r.Dispatch.PCIeUs <= 0 {
		t.Errorf("the copies of a combine take %v µs and those of a dispatch %v, but one GPU would need %v for the first", got, *r.Dispatch.PCIeUs, want)
	}
}

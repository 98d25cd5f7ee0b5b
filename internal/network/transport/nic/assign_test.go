package nic

import (
	"fmt"
	"runtime"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/network/transport/nic/nictest"
)

// below returns the path of a device in a slot of a PCIe switch. Two switches share
// a NUMA node, and each has its own host bridge.
func below(pcieSwitch, slot, function int) string {
	bus := 0x20 * (pcieSwitch + 1)
	return fmt.Sprintf("pci0000:%02x/0000:%02[1]x:01.0/0000:%02x:00.0/0000:%02x:%02x.0/0000:%02x:00.%d", bus, bus+1, bus+2, slot, bus+10+slot, function)
}

// assignments returns each rank's ports, separated by " | ".
func assignments(tree *nictest.Tree, env string, rails int, gpus ...string) (string, error) {
	s, err := scan(tree, env)
	if err != nil {
		return "", err
	}
	settings, _ := ReadSettings(nictest.Env(env))
	var shares []string
	for self := range gpus {
		ports, err := Sysfs(tree.Root).Assign(s.Ports, settings, LocalRanks{gpus, self}, rails)
		if err != nil {
			return "", err
		}
		shares = append(shares, strings.ReplaceAll(Names(ports), ":1", ""))
	}
	return strings.Join(shares, " | "), nil
}

// The NICs' names run against the order of the switches.
func TestTwoGPUsAndTwoNICsOnEachSwitch(t *testing.T) {
	tree := nictest.New(t, nictest.NIC{Name: "storage", Path: "pci0000:00/0000:00:02.0/0000:03:00.0"})
	var gpus []string
	for i := range 8 {
		gpus = append(gpus, tree.AddDevice(below(i/2, i%2, 0), i/4))
		tree.AddNIC(nictest.NIC{Name: string(rune('h' - i)), Path: below(i/2, 2+i%2, 0), NUMA: i / 4})
	}
	for _, c := range []struct {
		env   string
		rails int
		gpus  []string
		want  string
	}{
		{"", 0, gpus, "h | g | f | e | d | c | b | a"},
		{"", 0, []string{gpus[1], gpus[0]}, "g | h"},
		{"", 0, []string{gpus[0], gpus[7]}, "h, g | b, a"},
		{"", 0, []string{gpus[2], gpus[2], gpus[3]}, "f | f | e"},
		{"", 0, []string{"00000000:2A:00.0"}, "h, g"},
		{"", 0, []string{""}, "storage, h, g, f, e, d, c, b, a"},
		{"", 1, gpus[:1], "h"},
		{"", 1, gpus[:2], "h | g"},
		{"", 3, gpus[7:], "d, b, a"},
		{"NCCL_IB_HCA=a,b", 5, gpus[:1], "b, a"},
		// Without its neighbour, a GPU shares the other near NIC.
		{"NCCL_IB_HCA=^g", 0, gpus[:4], "h | h | f | e"},
		// Without both, it stays on its NUMA node, and leaves others their own.
		{"NCCL_IB_HCA=^g,h", 0, []string{gpus[0], gpus[2], gpus[3]}, "storage | f | e"},
		{"NVSHMEM_ENABLE_NIC_PE_MAPPING=1 NVSHMEM_HCA_PE_MAPPING=a:1:2,c:1:1", 0, gpus[:4], "a | a | c | a"},
		{"NVSHMEM_ENABLE_NIC_PE_MAPPING=1 NVSHMEM_HCA_PE_MAPPING=a:1:1,z:1:1", 0, gpus[:2], "error: gives z:1 to local rank 1"},
		{"", 0, []string{"GPU-1234"}, `error: "GPU-1234" is not a PCI bus id`},
	} {
		got, err := assignments(tree, c.env, c.rails, c.gpus...)
		expect(t, fmt.Sprint(c.env, c.rails, c.gpus), got, err, c.want)
	}
}

func TestBothPortsOfACardAreRails(t *testing.T) {
	tree := nictest.New(t,
		nictest.NIC{Name: "a0", Path: below(0, 2, 0), Gbps: 100}, nictest.NIC{Name: "a1", Path: below(0, 2, 1), Gbps: 200},
		nictest.NIC{Name: "b", Path: below(0, 3, 0), Gbps: 100}, nictest.NIC{Name: "b", Path: below(0, 3, 0), Port: 2, Gbps: 100})
	gpus := []string{tree.AddDevice(below(0, 0, 0), 0), tree.AddDevice(below(0, 1, 0), 0)}
	got, err := assignments(tree, "", 0, gpus...)
	expect(t, "all rails", got, err, "a0, a1 | b, b:2")
	got, err = assignments(tree, "", 1, gpus...)
	expect(t, "the faster rail", got, err, "a1 | b")
}

func TestANICWithItsOwnSwitchIsNoFarther(t *testing.T) {
	tree := nictest.New(t, nictest.NIC{Name: "plain", Path: below(0, 2, 0)},
		nictest.NIC{Name: "deep", Path: below(0, 3, 0) + "/0000:30:00.0/0000:31:00.0"}, nictest.NIC{Name: "other", Path: below(1, 2, 0)})
	got, err := assignments(tree, "", 0, tree.AddDevice(below(0, 0, 0), 0))
	expect(t, "", got, err, "plain, deep")
}

func TestAFlatTopologyIsDealtEvenly(t *testing.T) {
	tree := nictest.New(t)
	for i := range 4 {
		tree.AddNIC(nictest.NIC{Name: fmt.Sprint("ib", i), Path: fmt.Sprintf("pci010%d:00/010%[1]d:00:00.0", i), NUMA: -1})
	}
	// The second GPU is not in sysfs at all.
	got, err := assignments(tree, "", 0, tree.AddDevice("pci0001:00/0001:00:00.0", -1), "0002:00:00.0")
	expect(t, "", got, err, "ib0, ib2 | ib1, ib3")
}

func TestAManagementNICIsNoRailAndAFarGPUIsNamed(t *testing.T) {
	for state, want := range map[string]string{"4: ACTIVE": "a | b | c", "1: DOWN": "b | b | c"} {
		tree := nictest.New(t, nictest.NIC{Name: "a", Path: below(0, 2, 0), State: state}, nictest.NIC{Name: "b", Path: below(1, 2, 0)},
			nictest.NIC{Name: "c", Path: below(2, 2, 0), NUMA: 1}, nictest.NIC{Name: "bond", Path: below(0, 3, 0), Gbps: 25})
		gpus := []string{tree.AddDevice(below(0, 0, 0), 0), tree.AddDevice(below(1, 0, 0), 0), tree.AddDevice(below(2, 0, 0), 1)}
		got, err := assignments(tree, "", 0, gpus...)
		expect(t, state, got, err, want)
		s, _ := scan(tree, "")
		warning := Sysfs(tree.Root).FarGPUs(s.Ports, LocalRanks{GPUs: gpus})
		if down := state == "1: DOWN"; (warning != "") != down || down && !strings.Contains(warning, "from GPU "+gpus[0]+" than") {
			t.Errorf("with the state %s, the warning is %q", state, warning)
		}
	}
}

func TestGPUDirectIsLimitedByDistance(t *testing.T) {
	tree := nictest.New(t, nictest.NIC{Name: "switch", Path: below(0, 2, 0)}, nictest.NIC{Name: "cpu", Path: below(1, 2, 0)},
		nictest.NIC{Name: "socket", Path: below(2, 2, 0), NUMA: 1})
	gpu := tree.AddDevice(below(0, 0, 0), 0)
	usual := 1
	if runtime.GOARCH == "arm64" {
		usual = 2
	}
	// The number says how many of the three NICs may reach the GPU.
	for env, allowed := range map[string]int{
		"": usual, "NCCL_TOPO_FILE=vm.xml": 3, "NCCL_NET_GDR_LEVEL=LOC": 0, "NCCL_NET_GDR_LEVEL=0": 0, "NCCL_NET_GDR_LEVEL=NVL": 0, "NCCL_NET_GDR_LEVEL=PIX": 1, "NCCL_NET_GDR_LEVEL=2": 1,
		"NCCL_NET_GDR_LEVEL=PHB": 2, "NCCL_NET_GDR_LEVEL=near": usual, "NCCL_NET_GDR_LEVEL=SYS": 3, "NCCL_NET_GDR_LEVEL=5": 3, "NCCL_NET_GDR_READ=0": 0, "NCCL_NET_GDR_READ=1": usual,
		"NCCL_NET_GDR_LEVEL=PIX NCCL_TOPO_FILE=vm.xml": 3, "NCCL_NET_GDR_LEVEL=LOC NCCL_TOPO_FILE=vm.xml": 0,
	} {
		settings, _ := ReadSettings(nictest.Env(env))
		s, err := scan(tree, env)
		if err != nil {
			t.Fatal(err)
		}
		for i, p := range s.Ports {
			if why := Sysfs(tree.Root).ForbidsGPUDirect(settings, gpu, []Port{p}); (why == "") != (i < allowed) {
				t.Errorf("with %q, %v gave %q", env, p, why)
			}
		}
	}
	settings, _ := ReadSettings(nictest.Env(""))
	s, _ := scan(tree, "")
	efa := s.Ports[2]
	efa.Kind = EFA
	forbids := func(gpu string, p Port) string { return Sysfs(tree.Root).ForbidsGPUDirect(settings, gpu, []Port{p}) }
	if why := forbids(gpu, efa) + forbids(gpu, Port{}) + forbids("0000:ff:00.0", s.Ports[2]); why != "" {
		t.Errorf("a distance that sysfs may not know gave %q", why)
	}
}

package nic

import (
	"fmt"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/network/transport/nic/nictest"
)

func scan(tree *nictest.Tree, env string) (ScanResult, error) {
	settings, err := ReadSettings(nictest.Env(env))
	if err != nil {
		return ScanResult{}, err
	}
	return Sysfs(tree.Root).Scan(settings)
}

// expect compares an outcome with want, which starts with "error: " for an error
// that must contain the rest.
func expect(t *testing.T, label, got string, err error, want string) {
	t.Helper()
	if text, ok := strings.CutPrefix(want, "error: "); ok && (err == nil || !strings.Contains(err.Error(), text)) || !ok && (err != nil || got != want) {
		t.Errorf("%s: got %q and the error %v, want %q", label, got, err, want)
	}
}

func TestPortFilters(t *testing.T) {
	tree := nictest.New(t, nictest.NIC{Name: "mlx4_0"}, nictest.NIC{Name: "mlx4_0", Port: 2},
		nictest.NIC{Name: "mlx5_1"}, nictest.NIC{Name: "mlx5_10"}, nictest.NIC{Name: "mlx5_2", State: "1: DOWN"})
	for env, want := range map[string]string{
		"":                                    "mlx4_0:1, mlx4_0:2, mlx5_1:1, mlx5_10:1",
		"NCCL_IB_HCA=mlx5":                    "mlx5_1:1, mlx5_10:1",
		"NCCL_IB_HCA=mlx5_1":                  "mlx5_1:1, mlx5_10:1",
		"NCCL_IB_HCA==mlx5_1":                 "mlx5_1:1",
		"NCCL_IB_HCA==mlx5_10:1,mlx4_0:2,":    "mlx4_0:2, mlx5_10:1",
		"NCCL_IB_HCA=mlx4_0:2:0:1,mlx5_10:":   "mlx4_0:2, mlx5_10:1",
		"NCCL_IB_HCA==mlx4_0::3,mlx5_1:1::0":  "mlx4_0:1, mlx4_0:2, mlx5_1:1",
		"NCCL_IB_HCA=^mlx5_1":                 "mlx4_0:1, mlx4_0:2",
		"NCCL_IB_HCA=^=mlx5_1,mlx4_0:1":       "mlx4_0:2, mlx5_10:1",
		"NVSHMEM_HCA_LIST=mlx5_1:1":           "mlx5_1:1",
		"NVSHMEM_HCA_LIST=^mlx4_0":            "mlx5_1:1, mlx5_10:1",
		"NVSHMEM_HCA_LIST=x NCCL_IB_HCA=mlx4": "mlx4_0:1, mlx4_0:2",
		"NCCL_IB_DISABLE=0 NCCL_IB_HCA=mlx4":  "mlx4_0:1, mlx4_0:2",
		"NCCL_IB_HCA=^mlx":                    "none NCCL_IB_HCA=^mlx excludes every RDMA port",
		"NCCL_IB_DISABLE=1 NCCL_IB_HCA=gone":  "none NCCL_IB_DISABLE=1 is set",
		"NCCL_IB_HCA==mlx5":                   "error: NCCL_IB_HCA==mlx5 matches no RDMA port; the host has: mlx4_0:1",
		"NCCL_IB_HCA=mlx5_1:2":                "error: matches no RDMA port",
		"NCCL_IB_HCA=mlx5_2":                  `error: mlx5_2:1: its state is "1: DOWN"`,
	} {
		s, err := scan(tree, env)
		expect(t, env, strings.TrimSpace(Names(s.Ports)+" "+s.Why), err, want)
	}
	s, err := scan(tree, "NCCL_IB_HCA=mlx4,mlx5_2,mlx5_3")
	if err != nil || len(s.Warnings) != 2 || !strings.Contains(s.Warnings[1], "names mlx5_3") {
		t.Errorf("names that cannot be used gave %q and %v", s.Warnings, err)
	}
}

func TestKinds(t *testing.T) {
	roce := nictest.NIC{Name: "eth", Ethernet: true, Gbps: 200}
	efa := nictest.NIC{Name: "rdmap16s27", Path: "pci0000:10/0000:10:1b.0", Driver: "efa", NodeType: "7: unspecified", Gbps: 100}
	for _, c := range []struct {
		nics      []nictest.NIC
		env, want string
	}{
		{nil, "", "none the host has no RDMA NIC"},
		{nil, "NCCL_IB_HCA=^mlx5_0", "none the host has no RDMA NIC"},
		{nil, "NCCL_IB_HCA=mlx5", "error: matches no RDMA port; the host has: none"},
		{[]nictest.NIC{roce, {Name: "ib"}}, "", "ib:1"},
		{[]nictest.NIC{roce, {Name: "ib", Gbps: 100}}, "", "eth:1"},
		{[]nictest.NIC{efa, {Name: "ib"}}, "", "rdmap16s27:1"},
		{[]nictest.NIC{efa}, "NCCL_IB_DISABLE=1", "rdmap16s27:1"},
		{[]nictest.NIC{{Name: "siw0", NodeType: "4: RNIC"}}, "", `error: siw0:1: its node type is "4: RNIC"`},
		{[]nictest.NIC{{Name: "ib", State: "2: INIT"}}, "", "error: subnet manager"},
	} {
		s, err := scan(nictest.New(t, c.nics...), c.env)
		expect(t, fmt.Sprint(c.nics, c.env), strings.TrimSpace(Names(s.Ports)+" "+s.Why), err, c.want)
	}
}

func TestGIDChoice(t *testing.T) {
	host := []string{"fe80::1 v1", "fe80::1 v2", "10.0.0.1 v1", "10.0.0.1 v2", "fd00::1 v1", "fd00::1 v2", "192.168.1.1 v1", "192.168.1.1 v2"}
	container := []string{"", "", "", "", "fe80::2 v1", "fe80::2 v2", "10.0.0.2 v1", "10.0.0.2 v2"}
	for _, c := range []struct {
		gids      []string
		env, want string
	}{
		{host, "", "3 10.0.0.1"},
		{host, "NCCL_IB_GID_INDEX=-1", "3 10.0.0.1"},
		{host, "NCCL_IB_GID_INDEX=0", "0 fe80::1"},
		{host, "NVSHMEM_IB_GID_INDEX=5", "5 fd00::1"},
		{host, "NCCL_IB_ROCE_VERSION_NUM=1", "2 10.0.0.1"},
		{host, "NCCL_IB_ADDR_FAMILY=AF_INET6", "5 fd00::1"},
		{host, "NVSHMEM_IB_ADDR_RANGE=192.168.0.0/16", "7 192.168.1.1"},
		{host, "NCCL_IB_ADDR_RANGE=172.16.0.0/12", "error: none of its 8 GIDs fits NCCL_IB_ADDR_RANGE=172.16.0.0/12"},
		{host, "NCCL_IB_GID_INDEX=9", "error: roce:1: NCCL_IB_GID_INDEX=9 names an empty GID entry"},
		{container, "", "7 10.0.0.2"},
		{container, "NCCL_IB_GID_INDEX=3", "error: names an empty GID entry"},
		{host[:3], "", "2 10.0.0.1"},
		{host[:3], "NCCL_IB_ROCE_VERSION_NUM=2", "error: fits NCCL_IB_ROCE_VERSION_NUM=2"},
		{host[:2], "", "0 fe80::1"},
		{[]string{"", "fe80:: v2"}, "", "error: give its network interface an IP address"},
	} {
		s, err := scan(nictest.New(t, nictest.NIC{Name: "roce", Ethernet: true, GIDs: c.gids}), c.env)
		got := ""
		for _, p := range s.Ports {
			got = fmt.Sprint(p.GID.Index, " ", p.GID.Addr.Unmap())
		}
		expect(t, fmt.Sprint(c.gids, c.env), got, err, c.want)
	}
	if s, err := scan(nictest.New(t, nictest.NIC{Name: "ib"}), "NCCL_IB_GID_INDEX=3"); err != nil || s.Ports[0].GID.Index != 0 {
		t.Errorf("InfiniBand without a FLID must use entry 0, as in NCCL, but got %+v and %v", s, err)
	}
	mixed := nictest.New(t, nictest.NIC{Name: "a", Ethernet: true, GIDs: host}, nictest.NIC{Name: "b", Ethernet: true, GIDs: container})
	if s, err := scan(mixed, "NCCL_IB_GID_INDEX=3"); err != nil || len(s.Warnings) != 1 || !strings.Contains(s.Warnings[0], "b:1 is up but not used") {
		t.Errorf("a port without that entry gave %+v and %v", s, err)
	}
}

func TestSettings(t *testing.T) {
	for env, want := range map[string]string{
		"": "0 0 20 7 0",
		"NCCL_IB_TC=106 NCCL_IB_SL=3 NCCL_IB_TIMEOUT=22 NCCL_IB_RETRY_CNT=5 NCCL_IB_PKEY=1":                                  "106 3 22 5 1",
		"NVSHMEM_IB_TRAFFIC_CLASS=0x60 NVSHMEM_IB_SL=4 NVSHMEM_IB_TIMEOUT=14 NVSHMEM_IB_RETRY_CNT=0 NVSHMEM_IB_PKEY_INDEX=2": "96 4 14 0 2",
		"NCCL_IB_SL=1 NVSHMEM_IB_SL=2 NCCL_IB_TC=-1 NCCL_IB_RETRY_CNT=13":                                                    "0 1 20 7 0",
	} {
		s, err := ReadSettings(nictest.Env(env))
		expect(t, env, fmt.Sprint(s.TrafficClass, s.ServiceLevel, s.Timeout, s.RetryCount, s.PKeyIndex), err, want)
	}
	for _, bad := range []string{
		"NCCL_IB_TC=256", "NCCL_IB_SL=16", "NVSHMEM_IB_SL=high", "NCCL_IB_TIMEOUT=32", "NCCL_IB_RETRY_CNT=-2",
		"NCCL_IB_GID_INDEX=256", "NCCL_IB_ROCE_VERSION_NUM=3", "NCCL_IB_DISABLE=maybe", "NCCL_IB_ADDR_FAMILY=IPv4",
		"NCCL_IB_ADDR_RANGE=10.0.0.0", "NCCL_IB_ADDR_RANGE=fd00::/8", "NCCL_IB_HCA=^", "NCCL_IB_HCA==^mlx5",
		"NCCL_IB_HCA=mlx5_0:x", "NCCL_IB_HCA=mlx5_0:0", "NCCL_IB_HCA=:1", "NCCL_IB_HCA=a:1:0:0:0", "NCCL_IB_QPS_PER_CONNECTION=0",
		"NVSHMEM_HCA_PE_MAPPING=mlx5_0:1",
	} {
		_, err := ReadSettings(nictest.Env("NVSHMEM_ENABLE_NIC_PE_MAPPING=1 " + bad))
		expect(t, bad, "", err, "error: "+bad+" cannot be honoured")
	}
}

func TestInfiniBandTakesTheGIDThatHasAFLID(t *testing.T) {
	tree := nictest.New(t, nictest.NIC{Name: "ib", GIDs: []string{"fec0:0:0:1::1", "fec0:0:2a:1::1", "fec0:0:0:1::2", "fec0:0:2b:1::1"}})
	for env, want := range map[string]int{"": 1, "NCCL_IB_ROUTABLE_FLID_GID_INDEX=2": 0, "NCCL_IB_ROUTABLE_FLID_GID_INDEX=3": 3} {
		if s, err := scan(tree, env); err != nil || s.Ports[0].GID.Index != want {
			t.Errorf("%q: got %+v and %v, want entry %d", env, s, err, want)
		}
	}
}

func TestDevicesOfOtherContainersAreLeftOut(t *testing.T) {
	ours, theirs := nictest.NIC{Name: "mlx5_1"}, nictest.NIC{Name: "mlx5_0", Withheld: true}
	for _, c := range []struct {
		nics      []nictest.NIC
		env, want string
	}{
		{[]nictest.NIC{theirs, ours}, "", "mlx5_1:1"},
		{[]nictest.NIC{theirs, ours}, "NCCL_IB_HCA=mlx5_0,mlx5_1", "mlx5_1:1"},
		{[]nictest.NIC{theirs, ours}, "NCCL_IB_HCA=mlx5_0", "error: mlx5_0:1: this container or job has not been given it"},
		{[]nictest.NIC{theirs}, "", "none this container or job has been given none of the host's RDMA devices; pass it /dev/infiniband"},
		{[]nictest.NIC{theirs, {Name: "mlx5_1", State: "1: DOWN"}}, "", "error: not ACTIVE"},
	} {
		s, err := scan(nictest.New(t, c.nics...), c.env)
		expect(t, fmt.Sprint(c.nics, c.env), strings.TrimSpace(Names(s.Ports)+" "+s.Why+strings.Join(s.Warnings, "")), err, c.want)
	}
	tree := nictest.New(t, ours)
	tree.Write("another", "class/infiniband_verbs/uverbs_mlx5_1/ibdev")
	_, err := scan(tree, "")
	expect(t, "no uverbs device", "", err, "error: load the kernel module ib_uverbs")
}

func TestSlowAdaptersAreLeftOutUnlessNamed(t *testing.T) {
	fast, bond := nictest.NIC{Name: "mlx5_0"}, nictest.NIC{Name: "mlx5_bond_0", Gbps: 25}
	var hundreds []nictest.NIC
	for _, name := range strings.Fields("a b c d e") {
		hundreds = append(hundreds, nictest.NIC{Name: name, Gbps: 100})
	}
	for _, c := range []struct {
		nics      []nictest.NIC
		env, want string
	}{
		{[]nictest.NIC{fast, bond}, "", "mlx5_0:1"},
		{[]nictest.NIC{fast, bond}, "NCCL_IB_HCA=mlx5", "mlx5_0:1"},
		{[]nictest.NIC{fast, bond}, "NCCL_IB_HCA=mlx5_0,mlx5_bond_0", "mlx5_0:1, mlx5_bond_0:1"},
		{[]nictest.NIC{bond}, "", "mlx5_bond_0:1"},
		{[]nictest.NIC{fast, {Name: "two", Gbps: 100}, {Name: "two", Port: 2, Gbps: 100}}, "", "mlx5_0:1, two:1, two:2"},
		// One fast NIC for storage does not displace the GPUs' own.
		{append(hundreds, fast), "", "a:1, b:1, c:1, d:1, e:1, mlx5_0:1"},
	} {
		s, err := scan(nictest.New(t, c.nics...), c.env)
		expect(t, fmt.Sprint(c.nics, c.env), Names(s.Ports), err, c.want)
	}
}

func TestListSaysWhyAPortIsLeftOut(t *testing.T) {
	tree := nictest.New(t, nictest.NIC{Name: "a"}, nictest.NIC{Name: "b", Withheld: true}, nictest.NIC{Name: "c", Gbps: 25},
		nictest.NIC{Name: "d", Ethernet: true, Gbps: 200})
	list, err := Sysfs(tree.Root).List(Settings{})
	for i, want := range []string{"", "has not been given", "less than half as fast", "RoCE is not"} {
		if p := list[i]; err != nil || p.Fault != nil || !strings.Contains(p.LeftOut, want) || want == "" && p.LeftOut != "" {
			t.Errorf("got %+v and %v, want %q", p, err, want)
		}
	}
}

func TestSlingshotIsNamed(t *testing.T) {
	tree := nictest.New(t)
	tree.Write("", "class/cxi/cxi0/uevent")
	s, err := scan(tree, "")
	expect(t, "", s.Why, err, "the host's NICs are Slingshot, which Shunter does not support")
}

func TestQueuePairsAndAdaptiveRouting(t *testing.T) {
	const never = "9223372036854775807"
	for env, want := range map[string]string{
		"":                               "1 8192 4 " + never,
		"NCCL_IB_QPS_PER_CONNECTION=2":   "2 8192 2 " + never,
		"NCCL_IB_QPS_PER_CONNECTION=128": "16 8192 16 " + never,
		"NCCL_IB_ADAPTIVE_ROUTING=0":     "1 " + never + " 4 " + never,
		"NCCL_IB_ADAPTIVE_ROUTING=-2 NCCL_IB_AR_THRESHOLD=-2": "1 8192 4 " + never,
		"NCCL_IB_ADAPTIVE_ROUTING=1 NCCL_IB_AR_THRESHOLD=0":   "1 0 4 0",
	} {
		s, err := ReadSettings(nictest.Env(env))
		ib, roce := Port{Kind: InfiniBand}, Port{Kind: RoCE}
		expect(t, env, fmt.Sprint(s.QueuePairs(ib), s.AdaptiveAbove(ib), s.QueuePairs(roce), s.AdaptiveAbove(roce)), err, want)
	}
}

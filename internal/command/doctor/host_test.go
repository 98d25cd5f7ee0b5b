package doctor

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/network/transport/nic/nictest"
)

func TestVariables(t *testing.T) {
	for _, c := range []struct {
		variables string
		canRun    bool
		want      []string
	}{
		{"HOME=/ SHELL=sh SHUNTER_TEST_TIER=full SHUNTER_HEAP=", true, []string{"0 warnings", "none is set"}},
		{"SHUNTER_HEAP=1GiB NCCL_IB_TC=106 SHUNTER_REPLACE_DEEP_EP=1 CUDA_VISIBLE_DEVICES=", true,
			[]string{"0 warnings", `CUDA_VISIBLE_DEVICES=""; NCCL_IB_TC=106; SHUNTER_HEAP=1GiB; SHUNTER_REPLACE_DEEP_EP=1`}},
		{"SHUNTER_TIMOUT=5", true, []string{"SHUNTER_TIMOUT is set, but", "meant SHUNTER_TIMEOUT"}},
		{"shunter_heap=1 SHUNTR_DEVICE=cpu SHUNTER_TIMEOUT_SECONDS=3", true, []string{"meant SHUNTER_HEAP", "meant SHUNTER_DEVICE", "meant SHUNTER_TIMEOUT"}},
		{"SHUNTER_SECERT=sesame SHUNTER_PASSWORD=sesame NCCL_TOKEN=sesame", true, []string{"2 warnings", "meant SHUNTER_SECRET", "use one of", "!sesame"}},
		{"NCCL_IB_TC=106 NCCL_P2P_LEVEL=SYS NCCL_IB_SPLIT_DATA_ON_QPS=1 NCCL_TOPO_FILE=a NCCL_ALGO=", true,
			[]string{"0 warnings", "does not follow these of NCCL's: NCCL_IB_SPLIT_DATA_ON_QPS, NCCL_TOPO_FILE", "!NCCL_ALGO"}},
		{"SHUNTER_SECRET=xq", true, []string{"SHUNTER_SECRET is set", "!xq"}},
		{`SHUNTER_SECRET=a"sesame SHUNTER_HEAP=a"sesame`, false, []string{`SHUNTER_HEAP: "(the secret)" is not a size`, "!sesame"}},
		{"SHUNTER_DEVICE=gpu", false, []string{"must be one of auto, cpu, cuda"}},
		{"RANK=2 WORLD_SIZE=2", false, []string{"failure launch under torchrun"}},
		{"SHUNTER_\x1b[2J=1", true, []string{"1 warning", "!\x1b"}},
	} {
		e := onHost(t, c.variables)
		e.checkVariables()
		expect(t, e.report(), c.canRun, c.want...)
	}
}

func TestNCCLsFileCounts(t *testing.T) {
	file := filepath.Join(t.TempDir(), "nccl.conf")
	if err := os.WriteFile(file, []byte("NCCL_IB_HCA=a\nNCCL_IB_TC=1\nNCCL_CROSS_NIC=0\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	e := onHost(t, "NCCL_IB_TC=106 NCCL_CONF_FILE="+file, nictest.NIC{Name: "a"}, nictest.NIC{Name: "b"})
	e.checkVariables()
	e.checkNICs()
	expect(t, e.report(), true, "nccl.conf sets NCCL_CROSS_NIC, NCCL_IB_HCA", "NCCL_IB_HCA=a; NCCL_IB_TC=106", "of NCCL's: NCCL_CROSS_NIC", "b:1 is left out by")
}

func TestNICs(t *testing.T) {
	const use = "pci0000:00/0000:00:01.0/0000:01:00.0"
	good, down := nictest.NIC{Name: "a"}, nictest.NIC{Name: "b", State: "1: DOWN"}
	roce := nictest.NIC{Name: "r", Ethernet: true, Gbps: 100, GIDs: []string{"fe80::1 v1", "fe80::1 v2", "10.0.0.1 v1", "10.0.0.1 v2"}}
	for _, c := range []struct {
		variables string
		nics      []nictest.NIC
		rdma      bool
		want      []string
	}{
		{"", nil, false, []string{"0 warnings", "has no RDMA NIC"}},
		{"", []nictest.NIC{good, roce}, true, []string{"0 warnings", "a:1 is active: InfiniBand at 400 Gb/s", "r:1 is left out, since RoCE"}},
		{"", []nictest.NIC{good, down}, true, []string{"1 warning", `b:1 cannot be used: its state is "1: DOWN"`, "NCCL_IB_HCA=^=b:1"}},
		{"NCCL_IB_HCA=^=b:1", []nictest.NIC{good, down}, true, []string{"0 warnings", "b:1 is left out by"}},
		{"", []nictest.NIC{down}, false, []string{"no RDMA port can be used", "SHUNTER_TRANSPORT=tcp"}},
		{"SHUNTER_TRANSPORT=tcp", []nictest.NIC{down}, false, []string{"0 warnings"}},
		{"NCCL_IB_DISABLE=1", []nictest.NIC{down}, false, []string{"0 warnings", "NCCL_IB_DISABLE=1 is set"}},
		{"NCCL_IB_HCA=a,zz", []nictest.NIC{good}, true, []string{"1 warning", "names zz"}},
		{"NCCL_IB_TC=high", []nictest.NIC{good}, false, []string{"warning variables", "NCCL_IB_TC"}},
		{"", []nictest.NIC{good, {Name: "c", Gbps: 100}}, true, []string{"c:1 runs at 100 Gb/s, but other ports at 400"}},
		{"", []nictest.NIC{roce}, true, []string{"0 warnings", "GID 3 (10.0.0.1, v2)"}},
		{"NCCL_IB_GID_INDEX=1", []nictest.NIC{roce}, true, []string{"GID 1, which is link-local or RoCE v1"}},
		{"NCCL_IB_GID_INDEX=2", []nictest.NIC{roce}, true, []string{"GID 2, which is link-local or RoCE v1"}},
		{"", []nictest.NIC{roce, {Name: "s", Ethernet: true, GIDs: []string{""}}}, true, []string{"1 warning", "s:1 cannot be used: it has no GID"}},
		{"", []nictest.NIC{{Name: "a", Path: use}}, true, []string{"a at 0000:01:00.0 has 8 of its 16 PCIe lanes"}},
		{"NCCL_SOCKET_IFNAME=nosuch", nil, false, []string{"warning network", "nosuch"}},
	} {
		e := onHost(t, c.variables, c.nics...)
		if len(c.nics) > 0 && c.nics[0].Path != "" {
			for file, lanes := range map[string]string{"current_link_width": "8\n", "max_link_width": "16\n"} {
				if err := os.WriteFile(filepath.Join(string(e.sysfs), "devices", use, file), []byte(lanes), 0o644); err != nil {
					t.Fatal(err)
				}
			}
		}
		e.checkVariables()
		if rdma := e.checkNICs(); rdma != c.rdma {
			t.Errorf("with %q and %+v, RDMA is %t", c.variables, c.nics, rdma)
		}
		expect(t, e.report(), true, c.want...)
	}
}

func TestLimits(t *testing.T) {
	for _, c := range []struct {
		limits
		rdma bool
		want string
	}{
		{limits{1 << 63, unlimited, 4096, nil}, true, "0 warnings"},
		{limits{64 << 10, unlimited, 4096, nil}, false, "0 warnings"},
		{limits{64 << 10, unlimited, 4096, nil}, true, "limited to 64 KiB, but RDMA registers most of a heap of 64 MiB fix: Run ulimit -l unlimited"},
		{limits{unlimited, 32 << 20, 4096, nil}, false, "32 MiB of memory is free"},
		{limits{unlimited, unlimited, 256, nil}, false, "only 256 files"},
		{limits{unlimited, unlimited, 4096, errors.New("too large")}, false, "shared memory cannot be made: too large"},
	} {
		e := onHost(t, "")
		e.checkVariables()
		e.judgeLimits(c.limits, c.rdma)
		expect(t, e.report(), true, c.want)
	}
	// The first is what Docker gives by default.
	for status, want := range map[string]bool{"CapEff:\t00000000a80425fb\n": false, "CapEff:\t00000000a80465fb\n": true, "": false} {
		if mayLockAll([]byte(status)) != want {
			t.Errorf("%q should give %t", status, want)
		}
	}
}

func TestAloneItPrintsText(t *testing.T) {
	for variables, want := range map[string]string{
		"SHUNTER_HEAP=16MiB": "A job can run on this host: 0 warnings.",
		"SHUNTER_HEAP=1":     "A job cannot run on this host: 1 failure",
	} {
		var out strings.Builder
		e := onHost(t, "SHUNTER_DEVICE=cpu SHUNTER_TRANSPORT=tcp "+variables)
		e.stdout = &out
		if err := e.run(t.Context()); !strings.HasPrefix(out.String(), want) || (err != nil) != strings.Contains(want, "cannot") {
			t.Errorf("%s gave %v and:\n%s", variables, err, &out)
		}
	}
}

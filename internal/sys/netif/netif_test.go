package netif

import (
	"net/netip"
	"strings"
	"testing"
)

// host returns made-up interfaces. Each but lo has the address 10.0.0.N, where N
// is its place in the list.
func host(names string) (up []Interface) {
	for n, name := range strings.Fields(names) {
		addr := netip.AddrFrom4([4]byte{10, 0, 0, byte(n)})
		if name == "lo" {
			addr = netip.MustParseAddr("127.0.0.1")
		}
		up = append(up, Interface{name, addr})
	}
	return up
}

func environment(assignments string) func(string) string {
	values := map[string]string{}
	for _, a := range strings.Fields(assignments) {
		name, value, _ := strings.Cut(a, "=")
		values[name] = value
	}
	return func(name string) string { return values[name] }
}

func TestPick(t *testing.T) {
	const (
		all     = "lo docker0 eth1 eth10 ib0 ib1"
		nccl    = "NCCL_SOCKET_IFNAME="
		nvshmem = " NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME="
		gloo    = " GLOO_SOCKET_IFNAME="
	)
	for _, c := range []struct{ up, env, routed, want string }{
		{all, nccl + "eth1", "", "eth1 eth10"},
		{all, nccl + "=eth1", "", "eth1"},
		{all, nccl + "ib1,,eth", "", "ib1 eth1 eth10"},
		{all, nccl + "=ib0,eth1", "", "ib0 eth1"},
		{all, nccl + "^docker,eth1", "", "ib0 ib1"},
		{all, nccl + "^=docker0,eth1", "", "eth10 ib0 ib1"},
		{all, nccl + "^docker,eth", "10.0.0.5", "ib1 ib0"},
		{all, nccl + "^docker", "127.0.0.1", "lo"},
		{"lo docker0", nccl + "^docker", "", "lo"},
		{all, nccl + "ib0", "127.0.0.1", "ib0"},
		{all, nccl + "ib0" + nvshmem + "ib1" + gloo + "eth1", "", "ib0"},
		{all, nvshmem + "ib" + gloo + "eth1", "", "ib0 ib1"},
		{all, gloo + "eth1,ib1", "", "eth1 ib1"},
		{all, nccl, "127.0.0.1", "lo"},
		{all, "", "10.0.0.3", "eth10"},
		{all, "", "", "ib0 ib1"},
		{"lo docker0 virbr0 eth0", "", "", "eth0"},
		{"lo virbr0 docker0", "", "", "docker0"},
		{"virbr0 lo", "", "", "lo"},
	} {
		routed, _ := netip.ParseAddr(c.routed)
		found, err := pick(environment(c.env), host(c.up), routed)
		var names []string
		for _, i := range found {
			names = append(names, i.Name)
		}
		if got := strings.Join(names, " "); got != c.want || err != nil {
			t.Errorf("%+v: got %q, %v", c, got, err)
		}
	}
}

func TestVariableThatCannotBeHonoured(t *testing.T) {
	for _, env := range []string{
		"NCCL_SOCKET_IFNAME=ib", "NCCL_SOCKET_IFNAME==eth", "NCCL_SOCKET_IFNAME=^eth,lo", "NCCL_SOCKET_IFNAME=,",
		"NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME=ib", "GLOO_SOCKET_IFNAME=eth",
	} {
		_, err := pick(environment(env), host("lo eth0"), netip.MustParseAddr("127.0.0.1"))
		if err == nil || !strings.Contains(err.Error(), env) || !strings.Contains(err.Error(), "lo (127.0.0.1), eth0 (10.0.0.1)") {
			t.Errorf("%s: got %v", env, err)
		}
	}
	if _, err := pick(environment(""), nil, netip.Addr{}); err == nil {
		t.Error("a host without interfaces got one")
	}
}

func TestPreferredAddress(t *testing.T) {
	for list, want := range map[string]string{
		"fe80::1 fd00::1 10.0.0.1": "10.0.0.1",
		"fe80::1 fd00::1":          "fd00::1",
		"fe80::1":                  "invalid IP",
	} {
		var addrs []netip.Addr
		for _, a := range strings.Fields(list) {
			addrs = append(addrs, netip.MustParseAddr(a))
		}
		if got := preferred(addrs).String(); got != want {
			t.Errorf("%s: got %s, want %s", list, got, want)
		}
	}
}

func TestChooseOnLoopback(t *testing.T) {
	for _, toward := range []string{"127.0.0.1", "127.0.0.1:7000", "localhost:7000"} {
		if got, err := Choose(environment(""), toward); err != nil || !got.IsLoopback() {
			t.Errorf("%s: got %v, %v", toward, got, err)
		}
	}
}

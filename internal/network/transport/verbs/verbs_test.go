package verbs

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
	"github.com/shunter-ep/shunter/internal/network/transport/nic"
	"github.com/shunter-ep/shunter/internal/network/transport/nic/nictest"
	"github.com/shunter-ep/shunter/internal/network/transport/transporttest"
)

// TestRegistration plays libibverbs. The arguments are those of ibv_reg_mr(3).
func TestRegistration(t *testing.T) {
	memory, _ := transporttest.Region(t, 4096)
	errno, mr := uintptr(memory.Addr), uintptr(memory.Addr.Add(64))
	var calls []string
	var failing string
	note := func(name string, args ...uintptr) uintptr {
		calls = append(calls, fmt.Sprintf("%s%x", name, args))
		if strings.Contains(failing, name) {
			*at[int32](errno) = int32(unix.EFAULT)
			return 0
		}
		return mr
	}
	old := library{
		errnoLocation: purego.NewCallback(func() uintptr { return errno }),
		regMR:         purego.NewCallback(func(pd, addr, bytes, access uintptr) uintptr { return note("plain", pd, addr, bytes, access) }),
		deregMR:       purego.NewCallback(func(uintptr) uintptr { calls = append(calls, "free"); return 0 }),
	}
	recent := old
	recent.regMRIova2 = purego.NewCallback(func(pd, addr, bytes, iova, access uintptr) uintptr {
		return note("iova", pd, addr, bytes, iova, access)
	})
	recent.regDmabufMR = purego.NewCallback(func(pd, offset, bytes, iova, fd, access uintptr) uintptr {
		return note("dmabuf", pd, offset, bytes, iova, fd, access)
	})
	const byDmabuf, byPeermem = "dmabuf[d 0 200000000 7f0000000000 9 100007]", "iova[d 7f0000000000 200000000 7f0000000000 100007]"
	for _, c := range []struct {
		lib     library
		gpu     bool
		fd      int
		failing string
		want    []string
		err     string
	}{
		{recent, false, 0, "", []string{"iova[d 7f0000000000 200000000 7f0000000000 100003]", "free"}, ""},
		{recent, true, 9, "", []string{byDmabuf, "free"}, ""},
		{recent, true, -1, "", []string{byPeermem, "free"}, ""},
		{recent, true, 9, "dmabuf", []string{byDmabuf, byPeermem, "free"}, ""},
		{recent, true, 9, "dmabuf iova", []string{byDmabuf, byPeermem}, "by dma-buf: bad address; by peermem: bad address; load the kernel module nvidia-peermem"},
		{old, true, 9, "", []string{"plain[d 7f0000000000 200000000 7]", "free"}, ""},
		{old, true, 9, "plain", []string{"plain[d 7f0000000000 200000000 7]"}, "too old for dma-buf"},
	} {
		calls, failing = nil, c.failing
		d := domain{lib: &c.lib, pd: 0xd}
		_, err := d.register(transport.Region{Addr: 0x7f0000000000, Bytes: 8 << 30, GPU: c.gpu, DmabufFD: c.fd})
		if closeErr := d.close(); closeErr != nil || !slices.Equal(calls, c.want) || (err == nil) != (c.err == "") || !strings.Contains(fmt.Sprint(err), c.err) {
			t.Errorf("got %q and %v, want %q and %q", calls, err, c.want, c.err)
		}
	}

	recent.regDataDirectMR = purego.NewCallback(func(pd, offset, bytes, iova, _, access, mlx5Access uintptr) uintptr {
		return note("direct", pd, offset, bytes, iova, access, mlx5Access)
	})
	const direct = "direct[d 0 200000000 7f0000000000 100007 1]"
	for _, c := range []struct {
		env, failing string
		port         nic.Port
		want         []string
	}{
		{"NCCL_IB_PCI_RELAXED_ORDERING=0", "", nic.Port{}, []string{"dmabuf[d 0 200000000 7f0000000000 9 7]"}},
		{"NCCL_IB_PCI_RELAXED_ORDERING=2", "", nic.Port{}, []string{byDmabuf}},
		{"", "", nic.Port{DataDirect: true}, []string{direct}},
		{"", "direct", nic.Port{DataDirect: true}, []string{direct, byDmabuf}},
	} {
		calls, failing = nil, c.failing
		settings, _ := nic.ReadSettings(nictest.Env(c.env))
		d := (&driver{settings: settings}).newDomain(c.port)
		d.lib, d.pd = &recent, 0xd
		_, err := d.register(transport.Region{Addr: 0x7f0000000000, Bytes: 8 << 30, GPU: true, DmabufFD: 9, ExportForPCIe: func() (int, error) { return unix.Dup(2) }})
		if err != nil || !slices.Equal(calls, c.want) {
			t.Errorf("%+v: got %q and %v", c, calls, err)
		}
	}
}

func TestRoute(t *testing.T) {
	subnet := func(prefix, host byte) [16]byte { return [16]byte{7: prefix, 15: host} }
	p := port{
		info:     nic.Port{Kind: nic.InfiniBand, Number: 2, GID: nic.GID{Index: 3}},
		settings: nic.Settings{TrafficClass: 106, ServiceLevel: 5},
		own:      portInfo{GID: subnet(1, 1)},
	}
	local := ibvAHAttr{dlid: 9, serviceLevel: 5, port: 2}
	global := func(gid [16]byte) ibvAHAttr {
		return ibvAHAttr{dlid: 9, serviceLevel: 5, port: 2, isGlobal: 1, dgid: gid, sgidIndex: 3, hopLimit: 255, trafficClass: 106}
	}
	if got := p.route(portInfo{GID: subnet(1, 2), LID: 9}); got != local {
		t.Errorf("within an InfiniBand subnet: %+v", got)
	}
	if got := p.route(portInfo{GID: subnet(2, 2), LID: 9}); got != global(subnet(2, 2)) {
		t.Errorf("between InfiniBand subnets: %+v", got)
	}
	floating := func(gid [16]byte) [16]byte { gid[5] = 42; return gid }
	if got := p.route(portInfo{GID: floating(subnet(1, 2)), LID: 9}); got != local {
		t.Errorf("to another FLID within the subnet: %+v", got)
	}
	throughRouter := global(floating(subnet(2, 2)))
	if throughRouter.dlid = 42; p.route(portInfo{GID: throughRouter.dgid, LID: 9}) != throughRouter {
		t.Errorf("to a FLID in another subnet: %+v", p.route(portInfo{GID: throughRouter.dgid, LID: 9}))
	}
	p.alwaysGlobal, p.info.Kind = true, nic.RoCE
	if got := p.route(portInfo{GID: throughRouter.dgid, LID: 9}); got != global(throughRouter.dgid) {
		t.Errorf("on RoCE, to an address that looks like a FLID: %+v", got)
	}
	if got := p.route(portInfo{GID: subnet(1, 2), LID: 9}); got != global(subnet(1, 2)) {
		t.Errorf("on RoCE: %+v", got)
	}
}

func TestErrorsSayWhatToDo(t *testing.T) {
	_, missing := loadFrom("libibverbs-absent.so")
	for err, want := range map[error]string{
		missing: "install rdma-core",
		adviseWithLimit(unix.ENOMEM, true, 65536): "the locked-memory limit is 65536 bytes",
		adviseWithLimit(unix.EPERM, true, 0):      "ulimit -l unlimited",
		adviseWithLimit(unix.EPERM, true, 65536):  "/dev/infiniband/uverbs",
		adviseWithLimit(unix.EACCES, false, 0):    "/dev/infiniband/uverbs",
	} {
		if !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%q lacks %q", err, want)
		}
	}
	if err := adviseWithLimit(unix.ENOMEM, false, 0); strings.Contains(err.Error(), "ulimit") {
		t.Errorf("%q blames a limit that is not set", err)
	}
}

func FuzzPeerInfo(f *testing.F) {
	for _, seed := range transporttest.Mutations([]byte(`{"Ports":[{},{"MTU":5,"Keys":[1,2]}],"RegionAddrs":[0,8],"Pairs":[[],[[{"Number":3}]]]}`)) {
		f.Add(seed)
	}
	peer := &link.Peer{RemoteIndex: 1, Links: []*link.Link{{RemotePort: 1, Paths: 1}}}
	f.Fuzz(func(t *testing.T, data []byte) {
		c, err := parsePeerInfo(data, peer, 2)
		if err == nil && (len(c.Pairs[1]) != 1 || len(c.Pairs[1][0]) != 1 || len(c.Ports[1].Keys) != 2 || len(c.RegionAddrs) != 2 || c.Ports[1].MTU > mtu4096) {
			t.Errorf("accepted %+v", c)
		}
	})
}

package choose

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/fabric"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
	"github.com/shunter-ep/shunter/internal/network/transport/nic"
	"github.com/shunter-ep/shunter/internal/network/transport/nic/nictest"
	"github.com/shunter-ep/shunter/internal/network/transport/tcp"
	"github.com/shunter-ep/shunter/internal/network/transport/transporttest"
	"github.com/shunter-ep/shunter/internal/sys/affinity"
)

// fakeDriver fails to open a device called "broken", and cannot reach GPU memory
// from one called "nogpu", nor without a dma-buf from one called "onlydmabuf".
type fakeDriver struct {
	link.Driver
	ports string
}

func newFake(ports []nic.Port) (link.Driver, error) {
	if strings.Contains(nic.Names(ports), "broken") {
		return nil, errors.New("broken:1: permission denied")
	}
	return fakeDriver{ports: nic.Names(ports)}, nil
}

func (d fakeDriver) TryGPU(trial transport.Region) error {
	if strings.Contains(d.ports, "onlydmabuf") && trial.DmabufFD < 0 {
		return errors.New("no dma-buf was offered")
	}
	if strings.Contains(d.ports, "nogpu") {
		return errors.New("no peermem")
	}
	return nil
}

func portsOf(c *Choice) string { return c.driver.(placedDriver).Driver.(fakeDriver).ports }

func fakeMachine(tree *nictest.Tree, id string) machine {
	return machine{
		sysfs: nic.Sysfs(tree.Root), id: id,
		newVerbs:  func(ports []nic.Port, _ nic.Settings) (link.Driver, error) { return newFake(ports) },
		newFabric: func(_ transport.Job, ports []nic.Port) (link.Driver, error) { return newFake(ports) },
	}
}

var (
	none []nictest.NIC
	ib   = []nictest.NIC{{Name: "mlx5_0"}}
	down = []nictest.NIC{{Name: "mlx5_0", State: "1: DOWN"}}
	roce = []nictest.NIC{{Name: "mlx5_0", Ethernet: true}}
	efa  = []nictest.NIC{{Name: "efa_0", Path: "pci0000:10/0000:10:1b.0", Driver: "efa"}}

	onlyDmabuf = []nictest.NIC{{Name: "onlydmabuf"}}
	withheld   = []nictest.NIC{{Name: "mlx5_0", Withheld: true}}
)

func TestChoice(t *testing.T) {
	for _, c := range []struct {
		want, env     string
		first, second []nictest.NIC
		// The outcome is the name and DirectGPU, or a part of every rank's error.
		outcome, log string
	}{
		{"", "", none, none, "tcp false", "the host has no RDMA NIC"},
		{Auto, "", ib, ib, "verbs true", ""},
		{Auto, "", roce, roce, "verbs true", ""},
		{Auto, "", efa, efa, "fabric true", ""},
		{Auto, "", ib, []nictest.NIC{{Name: "nogpu"}}, "verbs false", `rank=1 reason="no peermem"`},
		{Auto, "NCCL_IB_DISABLE=1", ib, down, "tcp false", "NCCL_IB_DISABLE=1 is set"},
		{Auto, "NCCL_NET_GDR_LEVEL=LOC", ib, ib, "verbs false", "NCCL_NET_GDR_LEVEL=LOC is set"},
		{Auto, "NCCL_NET_GDR_LEVEL=0", efa, efa, "fabric false", "NCCL_NET_GDR_LEVEL=0 is set"},
		{Auto, "", ib, onlyDmabuf, "verbs true", ""},
		{Auto, "NCCL_DMABUF_ENABLE=0", ib, onlyDmabuf, "verbs false", "no dma-buf was offered"},
		{Auto, "", withheld, withheld, "tcp false", "has been given none of the host's RDMA devices"},
		{TCP, "NCCL_IB_HCA=gone", ib, down, "tcp false", ""},
		{Fabric, "", ib, ib, "fabric true", ""},
		{Fabric, "FI_PROVIDER=tcp", ib, down, "fabric true", ""},
		{Fabric, "FI_PROVIDER=^tcp", ib, down, "rank 1: no RDMA port can be used", ""},
		{Auto, "", ib, down, `rank 1: no RDMA port can be used: mlx5_0:1: its state is "1: DOWN"`, ""},
		{Auto, "", ib, []nictest.NIC{{Name: "broken"}}, "rank 1: broken:1: permission denied; to run without RDMA, set SHUNTER_TRANSPORT=tcp", ""},
		{Auto, "", ib, none, "but rank 1 would use tcp (the host has no RDMA NIC)", ""},
		{Auto, "", ib, roce, "but rank 1 would use verbs (it has the RoCE port mlx5_0:1)", ""},
		{Auto, "NCCL_IB_HCA=mlx5", none, none, "NCCL_IB_HCA=mlx5 matches no RDMA port", ""},
		{Auto, "NCCL_IB_SL=99", ib, ib, "NCCL_IB_SL=99 cannot be honoured", ""},
		{Verbs, "", none, none, "verbs was asked for, but the host has no RDMA NIC", ""},
		{Verbs, "NCCL_IB_DISABLE=1", ib, ib, "verbs was asked for, but NCCL_IB_DISABLE=1 is set", ""},
		{Verbs, "", efa, efa, "needs SHUNTER_TRANSPORT=fabric", ""},
		{"udp", "", none, none, `the transport "udp" is unknown`, ""},
	} {
		machines := []machine{fakeMachine(nictest.New(t, c.first...), "a"), fakeMachine(nictest.New(t, c.second...), "b")}
		jobs := transporttest.Jobs(2)
		var log bytes.Buffer
		logger := slog.New(slog.NewTextHandler(&log, nil))
		transporttest.Each(2, func(rank int) error {
			jobs[rank].Getenv, jobs[rank].Log = nictest.Env(c.env), logger
			choice, err := machines[rank].choose(t.Context(), jobs[rank], c.want, &transport.Region{GPU: true})
			got := fmt.Sprint(err)
			if err == nil {
				got = fmt.Sprint(choice.Name, " ", choice.DirectGPU)
			}
			if !strings.Contains(got, c.outcome) {
				t.Errorf("%q with %q: rank %d got %q, want %q", c.want, c.env, rank, got, c.outcome)
			}
			return nil
		})
		if lines := strings.Count(log.String(), "\n"); lines != min(1, len(c.log)) || !strings.Contains(log.String(), c.log) {
			t.Errorf("%q with %q: the log is %q, want %q once", c.want, c.env, &log, c.log)
		}
	}
}

func TestOnlyRanksOfOneMachineShareItsNICs(t *testing.T) {
	tree := nictest.New(t, nictest.NIC{Name: "a"}, nictest.NIC{Name: "b"})
	jobs := transporttest.Jobs(3)
	transporttest.Must(t, transporttest.Each(3, func(rank int) error {
		jobs[rank].GPU = fmt.Sprintf("0000:0%d:00.0", rank)
		choice, err := fakeMachine(tree, []string{"x", "y", "x"}[rank]).choose(t.Context(), jobs[rank], Auto, nil)
		if want := []string{"a:1", "a:1, b:1", "b:1"}[rank]; err == nil && (portsOf(choice) != want || choice.DirectGPU) {
			return fmt.Errorf("got %+v, want the ports %s", choice, want)
		}
		return err
	}))
}

// Each NIC's network function hangs from the CPU, and its Data Direct device shares a
// switch with one GPU. The order of their addresses would pair them the other way.
func TestDataDirectDecidesWhichNICIsNearest(t *testing.T) {
	tree := nictest.New(t, nictest.NIC{Name: "a", Path: "pci0000:00/0000:01:00.0"}, nictest.NIC{Name: "b", Path: "pci0002:00/0002:01:00.0"})
	behind := func(domain int, leaf string) string {
		return fmt.Sprintf("pci000%d:00/000%[1]d:00:00.0/000%[1]d:01:00.0/000%[1]d:%s:00.0", domain, leaf)
	}
	gpus := []string{tree.AddDevice(behind(8, "06"), 0), tree.AddDevice(behind(9, "06"), 0)}
	direct := map[string]string{"a": behind(9, "03"), "b": behind(8, "03")}
	m := fakeMachine(tree, "x")
	m.dataDirect = func(p nic.Port) string { return "/devices/" + direct[p.Device] }
	for _, path := range direct {
		tree.AddDevice(path, 0)
	}
	trial := transport.Region{GPU: true, ExportForPCIe: func() (int, error) { return -1, errors.ErrUnsupported }}
	for env, want := range map[string][]string{"": {"b:1", "a:1"}, "NCCL_IB_DATA_DIRECT=0": {"a:1", "b:1"}} {
		jobs := transporttest.Jobs(2)
		transporttest.Must(t, transporttest.Each(2, func(rank int) error {
			jobs[rank].GPU = gpus[rank]
			choice, err := m.choose(t.Context(), withEnv(jobs[rank], env), Auto, &trial)
			if err == nil && portsOf(choice) != want[rank] {
				return fmt.Errorf("with %q, it got %s", env, portsOf(choice))
			}
			return err
		}))
	}
}

// placeSpy calls look whenever the library that it stands for would run.
type placeSpy struct {
	link.Driver
	look func()
}

func (s placeSpy) TryGPU(transport.Region) error { s.look(); return nil }

func (s placeSpy) Open(y *link.Layout) (link.Device, error) { s.look(); return s.Driver.Open(y) }

func TestLibfabricRunsInTheRanksContextAndNearItsNIC(t *testing.T) {
	cores := affinity.Allowed()
	cores = cores[min(len(cores), 1):min(len(cores), 2)]
	tree := nictest.New(t, efa...)
	tree.Write(strings.Trim(fmt.Sprint(cores), "[]"), "devices/system/node/node0/cpulist")
	m, job := fakeMachine(tree, "x"), transporttest.Jobs(1)[0]
	inContext, looks := false, 0
	job.InGPUContext = func(f func()) error {
		inContext = true
		f()
		inContext = false
		return nil
	}
	look := func() {
		if looks++; !inContext || len(cores) > 0 && !slices.Equal(affinity.Allowed(), cores) {
			t.Errorf("call %d runs on the cores %v, and its being in the context is %v", looks, affinity.Allowed(), inContext)
		}
	}
	m.newFabric = func(job transport.Job, _ []nic.Port) (link.Driver, error) {
		look()
		return placeSpy{tcp.New(job), look}, nil
	}
	choice, err := m.choose(t.Context(), job, Auto, &transport.Region{GPU: true})
	if err != nil {
		t.Fatal(err)
	}
	endpoint, err := choice.Connect(t.Context(), nil, nil)
	if err != nil || looks != 3 || !slices.Equal(choice.Cores, cores) {
		t.Fatalf("got %v after %d calls, with the cores %v", err, looks, choice.Cores)
	}
	_ = endpoint.Close()
}

func TestABuildWithoutLibfabricSaysHowToGetIt(t *testing.T) {
	_, err := Transport(t.Context(), withEnv(transporttest.Jobs(1)[0], "FI_PROVIDER=tcp"), Fabric, nil)
	if fabric.Built && err != nil || !fabric.Built && (err == nil || !strings.Contains(err.Error(), "-tags fabric")) {
		t.Errorf("got %v", err)
	}
}

func withEnv(job transport.Job, env string) transport.Job {
	job.Getenv = nictest.Env(env)
	return job
}

// exchange sends a write from rank 0 to rank 1 over the transport that is chosen.
func exchange(t *testing.T, want, name string, rails int) {
	ranks := transporttest.Connect(t, func(ctx context.Context, job transport.Job, peers []int, regions []transport.Region) (transport.Endpoint, error) {
		choice, err := Transport(ctx, job, want, nil)
		if err != nil || choice.Name != name {
			return nil, fmt.Errorf("got %+v, want %s: %w", choice, name, err)
		}
		return choice.Connect(ctx, peers, regions)
	}, transporttest.Jobs(2), 64)
	copy(ranks[0].Memory[0], "wagon")
	transporttest.Post(t, ranks, ranks[0], transport.Write{Peer: 1, Rail: rails - 1, Bytes: 5})
	transporttest.Until(t, ranks, func() bool { return ranks[1].Count(transport.Arrived) > 0 })
	if got := string(ranks[1].Memory[0][:5]); got != "wagon" || len(ranks[0].Rails(1)) != rails {
		t.Errorf("%q arrived over the rails %v", got, ranks[0].Rails(1))
	}
}

func TestTCPFromChoiceToData(t *testing.T) { exchange(t, TCP, TCP, 1) }

func TestSoftRoCEFromChoiceToData(t *testing.T) {
	if transporttest.InGuest(t) {
		exchange(t, Auto, Verbs, 2)
	}
}

func FuzzOffers(f *testing.F) {
	valid := []byte(`{"Name":"verbs","Kind":"RoCE","Site":"x","GPU":"0000:01:00.0"}`)
	for _, seed := range transporttest.Mutations(valid) {
		f.Add(valid, seed)
	}
	f.Fuzz(func(t *testing.T, a, b []byte) {
		if locals, err := compareOffers([][]byte{a, b}, 1); err == nil && locals.Self >= len(locals.GPUs) {
			t.Errorf("the rank is missing from %+v", locals)
		}
	})
}

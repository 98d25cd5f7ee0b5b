package choose

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/fabric"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
	"github.com/shunter-ep/shunter/internal/network/transport/nic"
	"github.com/shunter-ep/shunter/internal/network/transport/nic/nictest"
	"github.com/shunter-ep/shunter/internal/network/transport/transporttest"
)

// fakeDriver fails to open a device called "broken", and cannot reach GPU memory
// from one called "nogpu".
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

func (d fakeDriver) TryGPU(transport.Region) error {
	if strings.Contains(d.ports, "nogpu") {
		return errors.New("no peermem")
	}
	return nil
}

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
		if want := []string{"a:1", "a:1, b:1", "b:1"}[rank]; err == nil && (choice.driver.(fakeDriver).ports != want || choice.DirectGPU) {
			return fmt.Errorf("got %+v, want the ports %s", choice, want)
		}
		return err
	}))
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

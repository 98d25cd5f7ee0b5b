package engine

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cuda/emulator"
	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/choose"
	"github.com/shunter-ep/shunter/internal/network/transport/nic"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// needEmulator installs the emulator, unless the machine has a GPU.
func needEmulator(t *testing.T) {
	t.Helper()
	err := emulator.Provide()
	testenv.Need(t, !errors.Is(err, emulator.ErrUnavailable), fmt.Sprint(err))
	succeed(t, err)
}

// misdirected is a NIC whose writes on one rail complete, but land in the wrong place.
type misdirected struct {
	transport.Endpoint
	rail int
}

func (e misdirected) Write(w transport.Write) error {
	if w.Rail == e.rail {
		w.Dst.Offset += 16
	}
	return e.Endpoint.Write(w)
}

// TCP stands in for the NICs, and pinned memory for the GPU memory that they have registered.
func TestGPUDirectIsKeptOnlyIfAPatternCrossesEveryRail(t *testing.T) {
	needEmulator(t)
	for name, badRank := range map[string]int{"sound": -1, "one rail of one rank loses bytes": 2} {
		t.Run(name, func(t *testing.T) {
			log := new(bytes.Buffer)
			groups, err := JoinLocal(t.Context(), Settings{
				Size: 3, NodeSizes: []int{2, 1}, Device: device.CUDA, Transport: choose.TCP, Rails: 2, Heap: 1, RaiseHeap: true,
				GPU: new(0), Getenv: variables(""), Log: slog.New(slog.NewTextHandler(log, nil)),
			})
			if err != nil {
				t.Fatal(err)
			}
			defer func() { succeed(t, onRanks(groups, (*Group).Close)...) }()
			succeed(t, onRanks(groups, func(g *Group) error {
				if g.rank == badRank {
					g.settings.WrapEndpoint = func(_ int, inner transport.Endpoint) transport.Endpoint { return misdirected{inner, 1} }
				}
				size, choice := g.probeRegionBytes(), *g.network.choice
				segment, err := g.createSegment(PathPeer, "", segmentSpec{bytes: each(size), host: true})
				if err != nil {
					return err
				}
				choice.DirectGPU = true
				err = g.confirmGPUDirect(t.Context(), &choice, transport.Region{Addr: segment.Addr(), Bytes: size})
				if reasons := fmt.Sprint(g.Paths().Reasons); choice.DirectGPU != (badRank < 0) || strings.Contains(reasons, "the bytes from rank 2") != (badRank == 2) {
					t.Errorf("on rank %d DirectGPU is %v, for the reasons %s", g.rank, choice.DirectGPU, reasons)
				}
				return errors.Join(err, segment.Close())
			})...)
			if warnings := strings.Count(log.String(), "rows are staged"); warnings != min(badRank+1, 1) {
				t.Errorf("the log has %d warnings:\n%s", warnings, log)
			}
		})
	}
}

func TestEveryRankProbesTheNetworkWithPeersThatProbeIt(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 200 {
		var nodes, lost []int
		for node := range 2 + random.IntN(4) {
			nodes = append(nodes, slices.Repeat([]int{node}, 1+random.IntN(5))...)
		}
		// The first and the last rank stay, so two nodes do.
		for rank := 1; rank < len(nodes)-1; rank++ {
			if random.IntN(3) == 0 {
				lost = append(lost, rank)
			}
		}
		topology := round.NewTopology(nodes).Without(lost)
		for rank := range nodes {
			peers := probePeers(topology, rank)
			if (peers == nil) != topology.Lost(rank) || slices.ContainsFunc(peers, func(peer int) bool {
				return !slices.Contains(probePeers(topology, peer), rank) || !slices.Contains(topology.Linked(rank), peer)
			}) {
				t.Fatalf("with the nodes %v and without %v, rank %d probes %v", nodes, lost, rank, peers)
			}
		}
	}
}

func TestPeerAccessFollowsNCCLsRules(t *testing.T) {
	overPCIe := func(level nic.Level) gpuPair { return gpuPair{pcie: level, withoutNVLink: true} }
	overNVLink := gpuPair{pcie: nic.LevelSYS}
	for _, test := range []struct {
		env  string
		pair gpuPair
		want string
	}{
		{"", overNVLink, ""},
		{"", overPCIe(nic.LevelPXB), ""},
		{"", overPCIe(nic.LevelPHB), "set NCCL_P2P_LEVEL=PHB"},
		{"", gpuPair{pcie: nic.LevelSYS, withoutNVLink: true, onlyTwoOnAMD: true}, ""},
		{"NCCL_P2P_DISABLE=1;NCCL_P2P_LEVEL=SYS", overNVLink, "NCCL_P2P_DISABLE=1 forbids"},
		{"NCCL_TOPO_FILE=vm.xml", overPCIe(nic.LevelPHB), ""},
		{"NCCL_TOPO_FILE=vm.xml;NCCL_P2P_LEVEL=NVL", overPCIe(nic.LevelPHB), "NCCL_P2P_LEVEL=NVL forbids"},
		{"NCCL_P2P_DISABLE=0", overNVLink, ""},
		{"NCCL_P2P_LEVEL=0", overNVLink, "NCCL_P2P_LEVEL=0 forbids"},
		{"NCCL_P2P_LEVEL=NVL", overNVLink, ""},
		{"NCCL_P2P_LEVEL=NVL", overPCIe(nic.LevelPIX), "NCCL_P2P_LEVEL=NVL forbids"},
		{"NCCL_P2P_LEVEL=SYS", overPCIe(nic.LevelSYS), ""},
		{"NCCL_P2P_LEVEL=far", overPCIe(nic.LevelSYS), "host bridge"},
	} {
		o := test.pair.obstacle(variables(test.env))
		if (o.Reason == "") != (test.want == "") || !strings.Contains(o.Reason, test.want) || o.Asked != strings.HasSuffix(test.want, "forbids") {
			t.Errorf("%+v with %q: got %+v, wanted %q", test.pair, test.env, o, test.want)
		}
	}
}

// One GPU is enough for this, so it is how a real driver meets the probes and the fabric handles.
func TestEachPathIsProbedOnOneGPU(t *testing.T) {
	needEmulator(t)
	groups, err := JoinLocal(t.Context(), Settings{Size: 3, Device: device.CUDA, Heap: 1, RaiseHeap: true, GPU: new(0), Getenv: variables("")})
	if err != nil {
		t.Fatal(err)
	}
	defer func() { succeed(t, onRanks(groups, (*Group).Close)...) }()
	succeed(t, onRanks(groups, func(g *Group) error {
		p, err := newPathChooser(t.Context(), g.rankInfo)
		if err != nil {
			return err
		}
		// Fabric handles may be refused, but then with advice, and the other paths must still work.
		for _, path := range []PeerPath{PathFabric, PathPeer, PathHost} {
			o, err := p.check(t.Context(), path, g.member.Nodes())
			if err != nil {
				return err
			}
			if o.Reason != "" && (path != PathFabric || !strings.Contains(o.Reason, "IMEX")) {
				t.Errorf("the %s path has the obstacle %q", path, o.Reason)
			} else if g.rank == 0 {
				t.Logf("the %s path has the obstacle %q, and the domain is %q", path, o.Reason, p.gpus[0].Domain)
			}
		}
		return nil
	})...)
}

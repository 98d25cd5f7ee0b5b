package conformance

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/network/transport/transporttest"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// A machine is a made-up set of hosts for the emulator. Each rank is a process, and set-up must
// find the nodes by itself.
type machine struct {
	// Hosts has the number of ranks on each host. Each rank has a GPU of its own.
	Hosts []int
	// Cliques has the NVLink domain of each host, if there are any.
	Cliques []int
	// Variables are set on all ranks, as "A=1 B=2". The emulator's lack their prefix.
	Variables string
	// OneGPU puts all ranks of a host on its first GPU instead.
	OneGPU bool
	// RDMA joins the nodes by verbs, from GPU to GPU. Soft-RoCE needs all hosts in one namespace.
	RDMA bool
	// Path is the one that set-up must take. Warning is part of its only warning, if it is to give one.
	Path    engine.PeerPath
	Warning string

	// Namespaces stand in for the hosts. No descriptor can pass from one to another.
	Namespaces []*testenv.Namespace
	// InvitationFile is where rank 0 leaves the invitation for a new process.
	InvitationFile string
}

// place returns a rank's host, and its index there.
func (m *machine) place(rank int) (host, index int) {
	for rank >= m.Hosts[host] {
		host, rank = host+1, rank-m.Hosts[host]
	}
	return host, rank
}

// command returns the command that runs a program on a host, with only the machine's variables.
func (m *machine) command(program string, host int) *exec.Cmd {
	command := exec.Command(program)
	if m.Namespaces != nil {
		command = m.Namespaces[host].Command(context.Background(), program)
	}
	variables := fmt.Sprintf("GPUS=%d HOST=%d %s", slices.Max(m.Hosts), host, m.Variables)
	if m.Cliques != nil {
		variables += fmt.Sprint(" CLIQUE=", m.Cliques[host])
	}
	if m.RDMA {
		variables += " SHUNTER_TRANSPORT=verbs NCCL_MNNVL_ENABLE=1"
	}
	for variable := range strings.FieldsSeq(variables) {
		if !strings.HasPrefix(variable, "NCCL_") && !strings.HasPrefix(variable, "SHUNTER_") {
			variable = "SHUNTER_EMULATOR_" + variable
		}
		command.Env = append(command.Env, variable)
	}
	return command
}

// childWarnings is the log of a rank on a machine.
var childWarnings strings.Builder

var checksPath = script("checks the path", func(r *rank, _ job) {
	m, paths := r.spec.Machine, r.Paths()
	var sizes []int
	for _, members := range r.Topology().Members {
		sizes = append(sizes, len(members))
	}
	if paths.Peer != m.Path || !slices.Equal(sizes, r.spec.Nodes) || paths.Checked == m.OneGPU || paths.GPUDirect != m.RDMA {
		r.failf("wanted the path %s and nodes of %v, got %+v and %v", m.Path, r.spec.Nodes, paths, sizes)
	}
	logs, err := cluster.Gather(r.ctx, r.Member(), childWarnings.String())
	r.must(err)
	if log := strings.Join(logs, ""); strings.Count(log, "level=WARN") != min(len(m.Warning), 1) || !strings.Contains(log, m.Warning) {
		r.failf("wanted one warning with %q, or none if that is empty, and got:\n%s", m.Warning, log)
	}
})

// onMachine runs a test with a team on a machine that must turn out to have those nodes.
func onMachine(t *testing.T, s spec, m machine, test func(*testing.T, *team)) {
	if hasDriver() {
		t.Skip("only the emulator can be another machine")
	}
	onPaths(t, func(p path) bool { return p.Kernels == cmp.Or(s.Path.Kernels, "hopper") }, func(t *testing.T, p path) {
		if len(m.Hosts) > 1 && !m.RDMA {
			m.Namespaces = testenv.Network(t, len(m.Hosts))
		}
		m.InvitationFile = filepath.Join(t.TempDir(), "invitation")
		s.Path, s.Processes, s.Machine = p, true, &m
		team := newTeam(t, s)
		team.mustPlay(t, job{Script: checksPath})
		test(t, team)
	})
}

func TestSetUpFindsAPathThatWorks(t *testing.T) {
	const fabric, peer, host = engine.PathFabric, engine.PathPeer, engine.PathHost
	two, three, racks := []int{2}, []int{3}, []int{1, 1}
	for _, test := range []struct {
		name string
		tier testenv.Tier
		machine
		nodes []int
	}{
		{"NVLink", testenv.Full, machine{Hosts: two, Path: peer}, two},
		{"writes vanish", testenv.Quick, machine{Hosts: two, Variables: "PEERS=lossy", Path: host, Warning: "writes do not arrive"}, two},
		{"writes vanish on two hosts", testenv.Full, machine{Hosts: []int{2, 1}, Variables: "PEERS=lossy", Path: host, Warning: "writes do not arrive"}, []int{2, 1}},
		{"no peer access", testenv.Full, machine{Hosts: two, Variables: "PEERS=0 NCCL_P2P_LEVEL=SYS", Path: host, Warning: "no peer access"}, two},
		{"a GPU per container", testenv.Full, machine{Hosts: two, Variables: "PEERS=hidden", Path: host, Warning: "cannot map"}, two},
		{"too many peers", testenv.Full, machine{Hosts: three, Variables: "MOST_PEERS=1", Path: host, Warning: "resources exhausted"}, three},
		{"across a host bridge", testenv.Full, machine{Hosts: three, Variables: "PEERS=pcie", Path: host, Warning: "host bridge"}, three},
		{"across a host bridge by choice", testenv.Full, machine{Hosts: three, Variables: "PEERS=pcie NCCL_P2P_LEVEL=SYS", Path: peer}, three},
		{"NVLink only", testenv.Full, machine{Hosts: two, Variables: "NCCL_P2P_LEVEL=NVL", Path: peer}, two},
		{"peer access is disabled", testenv.Full, machine{Hosts: two, Variables: "NCCL_P2P_DISABLE=1", Path: host}, two},
		{"host memory is asked for", testenv.Full, machine{Hosts: two, Variables: "SHUNTER_PEER_PATH=host", Path: host}, two},
		{"host memory is disabled", testenv.Full, machine{Hosts: two, Variables: "PEERS=lossy NCCL_SHM_DISABLE=1", Path: peer, Warning: "through the network"}, racks},
		{"a GPU is idle", testenv.Full, machine{Hosts: two, OneGPU: true, Path: peer, Warning: "set_device"}, two},

		{"one domain", testenv.Quick, machine{Hosts: []int{2, 1}, Cliques: racks, Path: fabric}, three},
		{"two domains", testenv.Full, machine{Hosts: []int{1, 1, 1}, Cliques: []int{1, 1, 2}, Path: fabric}, []int{2, 1}},
		{"a domain per host", testenv.Full, machine{Hosts: []int{2, 1}, Cliques: []int{1, 2}, Path: peer}, []int{2, 1}},
		{"a host outside the fabric", testenv.Full, machine{Hosts: []int{2, 1, 1}, Cliques: []int{1, 1, 0}, Path: peer}, []int{2, 1, 1}},
		{"no IMEX channel", testenv.Full, machine{Hosts: []int{2, 1}, Cliques: racks, Variables: "IMEX=0", Path: peer, Warning: "IMEX channel"}, []int{2, 1}},
		{"IMEX has stopped", testenv.Full, machine{Hosts: []int{2, 1}, Cliques: racks, Variables: "IMEX=stopped", Path: peer, Warning: "nvidia-imex-ctl"}, []int{2, 1}},
		{"one domain needs no host memory", testenv.Full, machine{Hosts: racks, Cliques: racks, Variables: "IMEX=gpu", Path: fabric}, two},
		{"two domains do", testenv.Full, machine{Hosts: []int{2, 1, 1}, Cliques: []int{1, 1, 2}, Variables: "IMEX=gpu", Path: peer, Warning: "host memory"}, []int{2, 1, 1}},
		{"the fabric is disabled", testenv.Full, machine{Hosts: []int{2, 1}, Cliques: racks, Variables: "NCCL_MNNVL_ENABLE=0", Path: peer}, []int{2, 1}},
		{"the fabric is asked for", testenv.Full, machine{Hosts: two, Cliques: []int{1}, Variables: "NCCL_MNNVL_ENABLE=1", Path: fabric}, two},
		{"a missing fabric is asked for", testenv.Full, machine{Hosts: two, Variables: "NCCL_MNNVL_ENABLE=1", Path: peer, Warning: "no NVLink fabric"}, two},
	} {
		t.Run(test.name, func(t *testing.T) {
			testenv.From(t, test.tier)
			onMachine(t, spec{Nodes: test.nodes}, test.machine, func(t *testing.T, m *team) {
				m.mustPlay(t, job{Script: roundTrips, Plans: variety(m.spec)[4:5]})
			})
		})
	}
}

// The machines on which every kind of call, and the loss of ranks, are tried.
var (
	oneDomain    = machine{Hosts: []int{2, 2}, Cliques: []int{1, 1}, Path: engine.PathFabric}
	twoDomains   = machine{Hosts: []int{1, 1, 1, 1}, Cliques: []int{1, 1, 2, 2}, Path: engine.PathFabric}
	withoutPeers = machine{Hosts: []int{2, 2}, Variables: "NCCL_P2P_DISABLE=1 PEERS=0", Path: engine.PathHost}
	// fullRack is an NVL72.
	fullRack = machine{Hosts: nodes(18, 4), Cliques: nodes(18, 1), Path: engine.PathFabric}
	// rackAndHost adds a host of another domain.
	rackAndHost = machine{Hosts: append(nodes(18, 4), 2), Cliques: append(nodes(18, 1), 2), Path: engine.PathFabric}
)

func TestCallsOnOtherMachines(t *testing.T) {
	for _, test := range []struct {
		tier testenv.Tier
		machine
		lineup
	}{
		{testenv.Full, oneDomain, lineup{"one domain", spec{Nodes: nodes(1, 4)}, 1, "mixed split shared"}},
		{testenv.Full, twoDomains, lineup{"two domains", spec{Nodes: nodes(2, 2), Heap: 1}, 1, "mixed split shared"}},
		{testenv.Full, withoutPeers, lineup{"without peers", spec{Nodes: nodes(2, 2), Path: path{Kernels: "ampere"}}, 1, "mixed split shared"}},
		{testenv.Long, oneDomain, lineup{"one domain, all topics", spec{Nodes: nodes(1, 4)}, 2, all}},
		{testenv.Long, twoDomains, lineup{"two domains, all topics", spec{Nodes: nodes(2, 2)}, 2, all}},
		{testenv.Long, fullRack, lineup{"72 ranks", spec{Nodes: nodes(1, 72), Heap: 1, Timeout: 5 * time.Minute}, 1, least}},
		{testenv.Long, rackAndHost, lineup{"72 ranks and a second domain", spec{Nodes: []int{72, 2}, Heap: 1, Timeout: 5 * time.Minute}, 1, least}},
	} {
		t.Run(test.name, func(t *testing.T) {
			testenv.From(t, test.tier)
			onMachine(t, test.spec, test.machine, func(t *testing.T, m *team) {
				test.spec = m.spec
				for _, topic := range topics {
					if test.plays(topic.name) && (topic.name != "allocations" || !underRace()) {
						t.Run(topic.name, func(t *testing.T) { topic.test(t, m, test.cases) })
					}
				}
			})
		})
	}
}

// The emulator's GPU memory is host memory, so Soft-RoCE can register it.
func TestTwoDomainsOnSoftRoCE(t *testing.T) {
	if testenv.From(t, testenv.Long); hasDriver() {
		t.Skip("only the emulator can be another machine")
	}
	err := installEmulator()
	if testenv.Need(t, err == nil, fmt.Sprint(err)); !transporttest.InGuest(t) {
		return
	}
	on := machine{Hosts: []int{1, 1, 1}, Cliques: []int{1, 1, 2}, RDMA: true, Path: engine.PathFabric}
	onMachine(t, spec{Nodes: []int{2, 1}, Heap: 1, Timeout: 3 * time.Minute}, on, func(t *testing.T, m *team) {
		m.mustPlay(t, job{Script: roundTrips, Plans: variety(m.spec)[4:5]})
	})
}

var invites = script("invites", func(r *rank, _ job) {
	if r.Rank() == 0 {
		r.must(os.WriteFile(r.spec.Machine.InvitationFile, []byte(r.Invitation()), 0o600))
	}
})

// admits recovers the group with all its ranks. The culprit is a new process, which has just joined.
var admits = script("admits", func(r *rank, j job) {
	if !j.blames(r.Rank()) {
		var everyone []int
		for rank := range r.Size() {
			everyone = append(everyone, rank)
		}
		r.must(r.Recover(r.ctx, cluster.RecoveryOptions{Ranks: everyone}))
	}
	r.lost = layout.RankSet{}
	r.verifyLoss(nil, 2)
})

// replace starts a new process for a rank that was killed, on a machine that may differ.
func (m *team) replace(t *testing.T, rank int, on machine) {
	t.Helper()
	m.mustPlay(t, job{Script: invites, Fault: killed, Culprits: []int{rank}})
	invitation, err := os.ReadFile(m.Machine.InvitationFile)
	check(t, errors.Join(err, m.players[rank].close()))
	order := m.players[rank].(*child).order
	order.Invitation, order.Spec.Machine = string(invitation), &on
	m.players[rank], err = startChild(order)
	check(t, err)
}

func TestAKilledRankIsReplacedOnOtherMachines(t *testing.T) {
	for name, test := range map[string]struct {
		machine
		nodes []int
	}{"one domain": {oneDomain, nodes(1, 4)}, "two domains": {twoDomains, nodes(2, 2)}, "without peers": {withoutPeers, nodes(2, 2)}} {
		t.Run(name, func(t *testing.T) {
			testenv.From(t, testenv.Full)
			onMachine(t, spec{Nodes: test.nodes}, test.machine, func(t *testing.T, m *team) {
				plans := variety(m.spec)[3:]
				m.mustPlay(t, job{Script: recovers, Plans: plans, Fault: killed, Culprits: []int{2}})
				m.replace(t, 2, *m.Machine)
				m.mustPlay(t, job{Script: admits, Culprits: []int{2}}, job{Script: roundTrips, Plans: plans})
			})
		})
	}
}

// The emulator keeps a dead process's memory for those that have mapped it, as IMEX does. It cannot
// show what a host that loses power does to the rest of its own domain.
func TestTheOthersGoOnWithoutAllProcessesOf(t *testing.T) {
	for name, test := range map[string]struct {
		machine
		nodes []int
	}{"a host": {oneDomain, nodes(1, 4)}, "a domain": {twoDomains, nodes(2, 2)}} {
		t.Run(name, func(t *testing.T) {
			testenv.From(t, testenv.Full)
			onMachine(t, spec{Nodes: test.nodes}, test.machine, func(t *testing.T, m *team) {
				m.mustPlay(t, job{Script: recovers, Plans: variety(m.spec)[4:], Fault: killed, Culprits: []int{2, 3}})
			})
		})
	}
}

func TestANewProcessWhoseWritesVanishIsRefused(t *testing.T) {
	testenv.From(t, testenv.Full)
	onMachine(t, spec{Nodes: nodes(1, 2)}, machine{Hosts: []int{2}, Path: engine.PathPeer}, func(t *testing.T, m *team) {
		m.mustPlay(t, job{Script: recovers, Plans: variety(m.spec)[:1], Fault: killed, Culprits: []int{1}})
		lossy := *m.Machine
		lossy.Variables = "PEERS=lossy"
		m.replace(t, 1, lossy)
		m.players[1].(*child).killed = true // It exits with the same error.
		if err := m.players[0].play(t.Context(), job{Script: admits, Culprits: []int{1}}); !strings.Contains(fmt.Sprint(err), "writes do not arrive") {
			t.Errorf("the recovery gave %v", err)
		}
	})
}

func TestShrinkingAcrossHosts(t *testing.T) {
	for name, test := range map[string]struct {
		machine
		nodes []int
	}{"one domain": {oneDomain, nodes(1, 4)}, "two domains": {twoDomains, nodes(2, 2)}} {
		t.Run(name, func(t *testing.T) {
			testenv.From(t, testenv.Full)
			onMachine(t, spec{Nodes: test.nodes, Shrink: true}, test.machine, func(t *testing.T, m *team) {
				m.mustPlay(t, job{Script: shrinks, Plans: lateWeights(m.spec), Fault: killed, Culprits: []int{2, 1}, Repeats: 200})
			})
		})
	}
}

package engine

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/device/cuda"
	"github.com/shunter-ep/shunter/internal/engine/config"
	"github.com/shunter-ep/shunter/internal/network/transport/nic"
)

// A PeerPath is the way in which the GPUs of a node reach each other's slots. A group uses the
// same on all its nodes.
type PeerPath string

// The paths, in the order in which set-up tries them.
const (
	// PathFabric maps GPU memory by fabric handles. A node is then an NVLink domain, which may
	// span many hosts.
	PathFabric PeerPath = "fabric"
	// PathPeer maps GPU memory by descriptors, within one host.
	PathPeer PeerPath = "peer"
	// PathHost keeps the slots in pinned host memory, and so needs no peer access.
	PathHost PeerPath = config.Host
)

// Paths says how rows travel between the GPUs of a group. It is the same on all ranks, and
// for the life of the group. On the CPU it is the zero value.
type Paths struct {
	Peer PeerPath
	// Checked is set if kernels have moved a pattern over that path. Nothing is checked if all
	// ranks of each node share one GPU.
	Checked bool
	// GPUDirect is set if the NICs read and write GPU memory, which a pattern has shown too.
	GPUDirect bool
	// Reasons says why set-up has passed over each better path that the machines seemed to have.
	Reasons []string
}

// Paths returns what set-up has chosen. The caller must not change its Reasons.
func (r *rankInfo) Paths() Paths { return r.params.Paths }

// An obstacle is a reason not to take a path. The zero value is none.
type obstacle struct {
	Reason string
	// Asked is set if a setting has asked for it, so that it deserves no warning.
	Asked bool `json:",omitempty"`
}

// fallBack records why set-up has left a path, and logs that on one rank.
func (r *rankInfo) fallBack(message string, o obstacle) {
	r.params.Paths.Reasons = append(r.params.Paths.Reasons, message+": "+o.Reason)
	level := slog.LevelWarn
	if o.Asked {
		level = slog.LevelInfo
	}
	if r.rank == 0 {
		r.settings.Log.Log(context.Background(), level, message, "reason", o.Reason)
	}
}

// firstObstacle is collective, and returns the obstacle of the lowest rank that has one.
func (r *rankInfo) firstObstacle(ctx context.Context, mine obstacle) (obstacle, error) {
	all, err := cluster.Gather(ctx, r.member, mine)
	return cmp.Or(all...), err
}

// gpuInfo is what each rank tells the others about its GPU.
type gpuInfo struct {
	UUID, BusID string
	// Domain is equal on GPUs that NVLink joins across hosts, and empty if that is not to be used.
	Domain string `json:",omitempty"`
	// WantsFabric asks for fabric handles even within one host, and NoHostPath forbids PathHost.
	WantsFabric, NoHostPath bool `json:",omitempty"`
}

// pathChooser finds a path on which the ranks' GPUs can reach each other. All its methods that
// take a context are collective.
type pathChooser struct {
	*rankInfo
	gpu  *cuda.Device
	gpus []gpuInfo
}

func newPathChooser(ctx context.Context, r *rankInfo) (p pathChooser, err error) {
	p = pathChooser{rankInfo: r, gpu: r.device.(*cuda.Device)}
	s, info := &r.settings, r.device.Info()
	fabric := s.Getenv("NCCL_MNNVL_ENABLE")
	mine := gpuInfo{UUID: info.UUID, BusID: info.BusID, WantsFabric: fabric == "1", NoHostPath: s.Getenv("NCCL_SHM_DISABLE") == "1"}
	if level, setBy := peerLevel(s.Getenv); fabric != "0" && (setBy == "" || level != nic.LevelLOC) {
		if uuid, clique := p.gpu.Fabric(); uuid != "" {
			mine.Domain = uuid + " " + cliqueName(s.Getenv, clique)
		}
	}
	p.gpus, err = cluster.Gather(ctx, r.member, mine)
	return p, err
}

// choose takes the best path that works, and makes the group's nodes fit it.
func (p *pathChooser) choose(ctx context.Context) error {
	if p.settings.PeerPath == config.Host {
		o, err := p.try(ctx, PathHost, p.member.Nodes())
		if err == nil && o.Reason != "" {
			err = fmt.Errorf("SHUNTER_PEER_PATH is host, but %s", o.Reason)
		}
		return err
	}
	if taken, err := p.tryFabric(ctx); taken || err != nil {
		return err
	}
	nodes := p.member.Nodes()
	if p.params.Paths.Peer = PathPeer; !p.joinsGPUs(nodes) {
		return nil
	}
	peer, err := p.probe(ctx, PathPeer, false, nodes)
	if p.params.Paths.Checked = true; err != nil || peer.first.Reason == "" {
		return err
	}
	o := obstacle{"NCCL_SHM_DISABLE is set", true}
	if !slices.ContainsFunc(p.gpus, func(gpu gpuInfo) bool { return gpu.NoHostPath }) {
		if o, err = p.try(ctx, PathHost, nodes); err != nil {
			return err
		} else if o.Reason == "" {
			p.fallBack("rows between the GPUs of a host go through pinned host memory", peer.first)
			return nil
		}
	}
	p.fallBack("rows between some GPUs of a host go through the network",
		obstacle{peer.first.Reason + "; pinned host memory is not used because " + o.Reason, peer.first.Asked && o.Asked})
	return p.member.Split(ctx, func(rank int) bool { return peer.byPeer[rank].Reason == "" })
}

// tryFabric makes each NVLink domain a node, if all ranks are in one and that joins any hosts.
func (p *pathChooser) tryFabric(ctx context.Context) (taken bool, _ error) {
	const message = "NVLink is not used between hosts"
	wanted := slices.ContainsFunc(p.gpus, func(gpu gpuInfo) bool { return gpu.WantsFabric })
	domains := make([]int, p.size)
	for rank, gpu := range p.gpus {
		if gpu.Domain == "" {
			if wanted {
				p.fallBack(message, obstacle{Reason: fmt.Sprintf("the GPU of %s is in no NVLink fabric, as far as NVML tells", p.name(rank))})
			}
			return false, nil
		}
		domains[rank] = slices.IndexFunc(p.gpus, func(other gpuInfo) bool { return other.Domain == gpu.Domain })
	}
	nodes := p.member.NodesWithin(domains)
	if !wanted && slices.Max(nodes) >= slices.Max(p.member.Nodes()) {
		return false, nil
	}
	o, err := p.try(ctx, PathFabric, nodes)
	if taken = err == nil && o.Reason == ""; taken {
		p.member.SpanHosts(nodes)
	} else if err == nil {
		p.fallBack(message, o)
	}
	return taken, err
}

// try takes a path if check finds no obstacle.
func (p *pathChooser) try(ctx context.Context, path PeerPath, nodes []int) (obstacle, error) {
	o, err := p.check(ctx, path, nodes)
	if err == nil && o.Reason == "" {
		p.params.Paths.Peer, p.params.Paths.Checked = path, true
	}
	return o, err
}

// check probes each kind of memory that the ranks of a node share on a path.
func (p *pathChooser) check(ctx context.Context, path PeerPath, nodes []int) (obstacle, error) {
	result, err := p.probe(ctx, path, path == PathHost, nodes)
	if err == nil && result.first.Reason == "" && path == PathFabric && slices.Max(nodes) > 0 {
		// With a network, the mailboxes lie in host memory, where the proxies can read them.
		result, err = p.probe(ctx, path, true, nodes)
	}
	return result.first, err
}

// joinsGPUs reports whether any node has ranks on different GPUs.
func (p *pathChooser) joinsGPUs(nodes []int) bool {
	seen := map[int]string{}
	for rank, gpu := range p.gpus {
		if !p.member.Lost(rank) {
			if seen[nodes[rank]] = cmp.Or(seen[nodes[rank]], gpu.UUID); seen[nodes[rank]] != gpu.UUID {
				return true
			}
		}
	}
	return false
}

// recheckPath is collective, and checks the group's path after new processes have joined it.
// Their GPUs may be others than those that set-up checked.
func (r *rankInfo) recheckPath(ctx context.Context) error {
	p, err := newPathChooser(ctx, r)
	if err != nil || !p.joinsGPUs(r.member.Nodes()) {
		return err
	}
	o, err := p.check(ctx, r.params.Paths.Peer, r.member.Nodes())
	if err == nil && o.Reason != "" {
		return fmt.Errorf("a new process cannot take its place in its node: %s; start it on the GPU of the lost rank, or name the ranks without it", o.Reason)
	}
	return err
}

package engine

import (
	"context"
	"runtime"
	"sync"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/protocol/round"
)

// rankInfo is what all parts of a Group know about their rank. Each part embeds a pointer
// to it.
type rankInfo struct {
	rank, size int
	settings   Settings
	params     parameters
	device     device.Device
	// lifetime ends when Close begins.
	lifetime context.Context
	// closed is set under both the group's lock and that of its memory, so either lock is
	// enough to read it.
	closed bool
	// detached is set from when the rank leaves an epoch until it opens the next.
	detached bool

	// An epoch is the time between two recoveries. The member, the scheduler's topology, the
	// network's links and the monitor last for one epoch. They are replaced under both the
	// group's lock and epochMu, so either lock is enough to read them.
	epochMu   sync.Mutex
	member    *cluster.Member
	scheduler round.Scheduler
}

// Rank returns this rank's number.
func (r *rankInfo) Rank() int { return r.rank }

// Size returns the number of ranks.
func (r *rankInfo) Size() int { return r.size }

// withEpoch calls f, which replaces or reads what lasts for one epoch, under epochMu.
func (r *rankInfo) withEpoch(f func()) {
	r.epochMu.Lock()
	defer r.epochMu.Unlock()
	f()
}

// Topology says which ranks share a node. The caller must not change it.
func (r *rankInfo) Topology() (t *round.Topology) {
	r.withEpoch(func() { t = r.scheduler.Topology })
	return t
}

// Member returns the control plane, for collective calls between rounds. A
// recovery replaces it.
func (r *rankInfo) Member() (m *cluster.Member) {
	r.withEpoch(func() { m = r.member })
	return m
}

// Device returns the rank's device. Only the engine may run steps on it.
func (r *rankInfo) Device() device.Device { return r.device }

// SMs returns the limit on multiprocessors that has been set for all calls, or 0.
func (r *rankInfo) SMs() int { return r.settings.SMs }

// SingleRounding reports whether combines with late weights have no sums per node.
func (r *rankInfo) SingleRounding() bool { return r.settings.SingleRounding || r.settings.Shrink }

// Queue returns the rank's own stream, with the default number of SMs.
func (r *rankInfo) Queue() device.Queue { return device.Queue{Stream: r.device.Stream()} }

// host returns a rank's host. The ranks that a mirrored one stands for have its host.
func (r *rankInfo) host(rank int) string { return r.member.Host(rank % r.member.Size()) }

func (r *rankInfo) name(rank int) string { return diagnosis.Hosts(r.host).Name(rank) }

func (r *rankInfo) names(ranks []int) string { return diagnosis.Hosts(r.host).Names(ranks) }

// neighbours counts the ranks in this one's process and on its host, itself included.
func (r *rankInfo) neighbours() (inProcess, onHost int) {
	for rank := range r.member.Size() {
		if r.member.SameProcess(rank) {
			inProcess++
		}
		if r.member.Host(rank) == r.member.Host(r.Rank()) {
			onHost++
		}
	}
	return inProcess, onHost
}

// crowded reports whether this process has fewer than two cores for each of its ranks.
func (r *rankInfo) crowded() bool {
	inProcess, _ := r.neighbours()
	return 2*inProcess > runtime.GOMAXPROCS(0)
}

// wholeTopology returns the group's topology while no rank is lost.
func (r *rankInfo) wholeTopology() *round.Topology {
	if r.settings.Mirror != nil {
		return round.NewTopology(mirroredNodes(&r.settings))
	}
	t := round.NewTopology(r.member.Nodes())
	if r.settings.Shrink {
		return t.WithStandbys()
	}
	return t
}

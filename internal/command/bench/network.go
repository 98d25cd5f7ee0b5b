package bench

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/command/support/spawn"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/engine/config"
	"github.com/shunter-ep/shunter/internal/network/transport"
)

// With --nic-rate, rank 0 is the only one that runs. All others have its tokens and its routing, shifted
// by their own place in the group, so that its data can stand for theirs.

// readNIC takes in the values of --nic-rate and --nic-latency.
func (j *job) readNIC(o *options) error {
	rate, ok := readRate(o.nicRate)
	switch {
	case o.nicRate == "" && o.nicLatency != 0:
		return errors.New("--nic-latency needs --nic-rate")
	case o.nicRate != "" && !ok:
		return fmt.Errorf("--nic-rate is %q, but must be a rate in bytes from 1MB/s to 10TB/s, such as 46GB/s", o.nicRate)
	case o.nicLatency < 0 || o.nicLatency > time.Second:
		return fmt.Errorf("--nic-latency is %v, but must be from 0 to 1s", o.nicLatency)
	}
	j.NICRate, j.NICLatency = rate, o.nicLatency
	return nil
}

// checkNIC refuses a job in which one rank cannot stand for all.
func (j *job) checkNIC() error {
	sizes := spawn.NodeSizes(j.Nodes)
	switch {
	case len(sizes) < 2 || slices.Min(sizes) != slices.Max(sizes):
		return errors.New("--nic-rate needs at least 2 nodes of one size; give --nodes a count")
	case j.Experts%len(j.Nodes) != 0:
		return fmt.Errorf("--nic-rate needs the same number of experts on each rank, but %d ranks have %d", len(j.Nodes), j.Experts)
	case j.PCIe || j.Shared || j.Table != nil || j.File != nil || j.Odds != nil:
		return errors.New("with --nic-rate every rank has the same load, on a paced link; leave out --routing, --loads, --placement, --shared and --link-rate pcie")
	}
	return nil
}

// adapt turns the settings of all ranks into those of the one that stands for them.
func (j *job) adapt(s *engine.Settings) {
	if j.NICRate == 0 {
		return
	}
	s.Size, s.NodeSizes = 1, nil
	s.Mirror = &config.Mirror{Nodes: j.nodes(), NodeSize: j.nodeSize(), Connect: func(gpu device.Device, regions []transport.Region) (_ transport.Endpoint, err error) {
		j.nic, err = newPacedNIC(j, gpu, regions)
		return j.nic, err
	}}
}

func (j *job) nodeSize() int { return len(j.Nodes) / j.nodes() }

// original returns the rank whose tokens a rank has.
func (j *job) original(rank int) int {
	if j.NICRate > 0 {
		return 0
	}
	return rank
}

// shifted moves a rank forwards or backwards by another's node, and within its node by the other's index.
func (j *job) shifted(rank, by, direction int) int {
	nodes, size := j.nodes(), j.nodeSize()
	return (rank/size+nodes+direction*(by/size))%nodes*size + (rank%size+size+direction*(by%size))%size
}

// shiftedIDs returns rank 0's ids as another rank has them.
func (j *job) shiftedIDs(rank int) []int64 {
	ids, each := j.ids(0), int64(j.Experts/len(j.Nodes))
	first := make([]int64, len(j.Nodes))
	for owner := range first {
		first[owner] = int64(j.shifted(owner, rank, 1)) * each
	}
	for i, id := range ids {
		ids[i] = first[id/each] + id%each
	}
	return ids
}

// hooked reports whether the calls are split, as a server's are between nodes.
func (j *job) hooked() bool { return j.NICRate > 0 && j.Decode }

// lateHook returns the microseconds of a receive half that comes after a pause.
func (m *mirror) lateHook(ctx context.Context, op *operation, iters int, pause time.Duration) (*float64, error) {
	r := m.timed
	times, err := m.samplesOf(ctx, op, iters, func() (time.Duration, error) {
		if err := errors.Join(op.start(r, ctx, r.queue(), true), r.wait(ctx)); err != nil {
			return 0, err
		}
		time.Sleep(pause)
		return m.gpus.alone(ctx, func() error { return r.Receive(ctx, r.sent.Serial, r.Queue().Stream) })
	})
	if err != nil {
		return nil, err
	}
	return new(micros(times.median())), m.verify(ctx, op)
}

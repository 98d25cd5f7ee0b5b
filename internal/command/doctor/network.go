package doctor

import (
	"context"
	"fmt"
	"log/slog"

	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/choose"
	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/sys/mem"
	"github.com/shunter-ep/shunter/internal/sys/shm"
)

// setUpGroup is the control plane that the doctor gives to a transport's set-up. Agree
// tells all ranks of only one failure, so this type also keeps the rank's own. It waits for
// other ranks under the doctor's long deadline, so that the short one applies only to links.
type setUpGroup struct {
	ctx    context.Context
	member *cluster.Member
	own    error
}

func (w *setUpGroup) AllGather(_ context.Context, data []byte) ([][]byte, error) {
	return w.member.AllGather(w.ctx, data)
}

func (w *setUpGroup) Agree(_ context.Context, err error) error {
	if w.own == nil {
		w.own = err
	}
	return w.member.Agree(w.ctx, err)
}

// lastWarning is a log handler that keeps the rank and the reason of the last warning.
type lastWarning struct {
	slog.Handler
	last string
}

func (r *lastWarning) logger() *slog.Logger {
	r.Handler = slog.DiscardHandler
	return slog.New(r)
}

func (r *lastWarning) Enabled(_ context.Context, l slog.Level) bool { return l >= slog.LevelWarn }

func (r *lastWarning) Handle(_ context.Context, record slog.Record) error {
	for attr := range record.Attrs {
		switch attr.Key {
		case "rank":
			r.last = "rank " + attr.Value.String() + ": "
		case "reason":
			r.last += attr.Value.String()
		}
	}
	return nil
}

// checkLinks is collective. It opens the transport, even on one node, and measures
// the links between nodes. g is nil if set-up failed.
func (e *checker) checkLinks(ctx context.Context, topology *round.Topology, g *engine.Group) error {
	self, several := e.launcher.Rank, len(topology.Members) > 1
	w, log := &setUpGroup{ctx: ctx, member: e.member}, new(lastWarning)
	job := transport.Job{
		Rank: self, Group: w, Secret: e.member.Secret(), Listen: e.member.Address(), Rails: e.settings.Rails,
		GPU: e.busID(), Getenv: e.getenv, Timeout: 2 * min(e.linkTimeout, e.timeout()), Log: log.logger(),
	}
	host, err := shm.Private(regionBytes)
	if err := e.member.Agree(ctx, err); err != nil {
		return err
	}
	defer func() { _ = shm.Free(host) }()
	region := transport.Region{Addr: mem.Of(host), Bytes: regionBytes}
	onGPU, release := e.gpuRegion(g)
	defer release()

	choice, err := choose.Transport(ctx, job, e.settings.Transport, onGPU)
	if err != nil {
		// A job that needs the transport has failed in set-up, with this error.
		if !several {
			e.warn("transport", "a job of several nodes would not start: "+err.Error(), "Fix what this names; see docs/transports.md.")
		}
		return e.barrier(ctx)
	}
	switch {
	case choice.Name != choose.TCP:
		e.note("transport", choice.Name+" opens the RDMA ports")
		e.checkGPUDirect(choice, onGPU != nil, log.last)
	case several && e.own.WhyNoRDMA != "":
		e.warn("transport", "rows cross between nodes by TCP, which is much slower than RDMA: "+e.own.WhyNoRDMA,
			"If the hosts have RDMA NICs, load their drivers and give the container /dev/infiniband. Otherwise set SHUNTER_TRANSPORT=tcp.")
	}
	if !several {
		return nil
	}
	if choice.DirectGPU && onGPU != nil {
		region = *onGPU
	}
	links, err := (&linkProbe{checker: e, choice: choice, setUpGroup: w, region: region}).run(ctx, topology)
	e.judgeLinks(links)
	return err
}

// busID returns the GPU that set-up gives this rank, which decides its ports.
func (e *checker) busID() string {
	if len(e.gpus) == 0 {
		return ""
	}
	turn := 0
	for rank := range e.launcher.Rank {
		if e.member.Host(rank) == e.member.Host(e.launcher.Rank) {
			turn++
		}
	}
	return e.gpus[turn%len(e.gpus)].PCIBusID
}

// gpuRegion returns GPU memory for the NICs, or nil if there is none to offer.
func (e *checker) gpuRegion(g *engine.Group) (_ *transport.Region, release func()) {
	if g == nil || g.Device().Info().Kind != device.CUDA || e.settings.Transport == choose.TCP {
		return nil, func() {}
	}
	bytes := mem.Align(regionBytes, g.Device().Info().Granule)
	segment, err := g.Device().Create(fmt.Sprint("doctor's region ", e.launcher.Rank), bytes, 0)
	if err != nil {
		e.warn("gpudirect", "it was not tried: "+err.Error(), "Free the GPU's memory, and run this again.")
		return nil, func() {}
	}
	region, forget := g.GPURegion(segment, bytes)
	return &region, func() {
		forget()
		_ = segment.Close()
	}
}

// checkGPUDirect reports the trial of GPU memory. Only rank 0 hears why it failed.
func (e *checker) checkGPUDirect(choice *choose.Choice, offered bool, reason string) {
	switch {
	case !offered:
	case choice.DirectGPU:
		e.note("gpudirect", "the NICs can register GPU memory")
	case e.launcher.Rank == 0:
		e.add(warning, "gpudirect", e.everyone(), "the NICs cannot register GPU memory, so rows between nodes are staged in host memory: "+reason,
			"On every host, run modprobe nvidia-peermem, or use NVIDIA's open kernel driver with Linux 5.12 or later.")
	}
}

func (e *checker) everyone() []int {
	ranks := make([]int, e.launcher.Size)
	for rank := range ranks {
		ranks[rank] = rank
	}
	return ranks
}

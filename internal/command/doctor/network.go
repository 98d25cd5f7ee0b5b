package doctor

import (
	"context"
	"fmt"
	"log/slog"
	"runtime"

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

// linkWarnings is a log handler that makes findings of a transport's warnings, once it has a
// checker. A rail that fails its test write is left out, and only such a warning tells of it.
type linkWarnings struct {
	slog.Handler
	checker *checker
}

func (w *linkWarnings) Enabled(_ context.Context, l slog.Level) bool {
	return w.checker != nil && l >= slog.LevelWarn
}

func (w *linkWarnings) Handle(_ context.Context, record slog.Record) error {
	text := record.Message
	for attr := range record.Attrs {
		if attr.Key != "rank" {
			text += ": " + attr.Value.String()
		}
	}
	w.checker.warn("links", text, "Check the cables, routes and MTU of the ports that this names. Leave a port of another network out with NCCL_IB_HCA.")
	return nil
}

// checkLinks is collective. It opens the transport, even on one node, and measures
// the links between nodes. g is nil if set-up failed.
func (e *checker) checkLinks(ctx context.Context, topology *round.Topology, g *engine.Group) error {
	self, several := e.launcher.Rank, len(topology.Members) > 1
	w, log := &setUpGroup{ctx: ctx, member: e.member}, &linkWarnings{Handler: slog.DiscardHandler}
	job := transport.Job{
		Rank: self, Group: w, Secret: e.member.Secret(), Listen: e.member.Address(), Rails: e.settings.Rails,
		GPU: e.busID(), Getenv: e.getenv, Timeout: 2 * min(e.linkTimeout, e.timeout()), Log: slog.New(log),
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
	log.checker = e // The earlier warnings have findings of their own.
	if choice.FarGPUs != "" {
		e.warn("nic", choice.FarGPUs, "Look for a port that is down, slow or left out.")
	}
	var paths *engine.Paths
	if g != nil && several {
		paths = new(g.Paths())
	}
	switch {
	case choice.Name != choose.TCP:
		e.note("transport", choice.Name+" opens the RDMA ports")
		if onGPU != nil && e.checkGPUDirect(choice, paths) {
			region = *onGPU
		}
	case several && e.own.WhyNoRDMA != "":
		e.warn("transport", "rows cross between nodes by TCP, which is much slower than RDMA: "+e.own.WhyNoRDMA,
			"If the hosts have RDMA NICs, load their drivers and give the container /dev/infiniband. Otherwise set SHUNTER_TRANSPORT=tcp.")
	}
	if !several {
		return nil
	}
	if len(e.gpus) > 0 && runtime.GOMAXPROCS(0) == 1 {
		e.warn("limits", "the process may use only one core, so its proxy shares that with the caller and delays every round",
			"Give each rank four cores or more, as with srun --cpus-per-task 4 or mpirun --bind-to none, and leave GOMAXPROCS unset.")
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

// checkGPUDirect reports on a trial of GPU memory, and returns whether rows between nodes would
// lie there. paths is nil if the job has one node, where set-up sends no pattern through the NICs.
func (e *checker) checkGPUDirect(choice *choose.Choice, paths *engine.Paths) bool {
	const staged = "rows between nodes are staged in host memory: "
	switch {
	case !choice.DirectGPU:
		e.warn("gpudirect", staged+choice.WhyStaged,
			"If this names no variable, run modprobe nvidia-peermem on every host, or use NVIDIA's open kernel driver with Linux 5.12 or later.")
	case paths == nil:
		e.note("gpudirect", "the NICs can register GPU memory; only a job of several nodes shows that they reach it")
	case paths.GPUDirect:
		e.note("gpudirect", "a pattern has crossed every rail from GPU to GPU")
		return true
	default:
		e.warn("gpudirect", staged+"the NICs can register GPU memory, but set-up does not use it", "See the findings about peers.")
	}
	return false
}

func (e *checker) everyone() []int {
	ranks := make([]int, e.launcher.Size)
	for rank := range ranks {
		ranks[rank] = rank
	}
	return ranks
}

package cuda

import (
	"fmt"

	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/layout"
	"github.com/shunter-ep/shunter/internal/mem"
)

// launcher picks the kernel and the grain for each step of the call in params.
// None of its choices changes a result.
type launcher struct {
	*Device
	stream driver.Stream
	sms    int
}

// launch queues the first of the steps, or the first two as one kernel, and
// returns how many it took.
func (l *launcher) launch(steps []layout.Step) (int, error) {
	p, k := &l.params, l.kernels
	p.Step, p.Grain = steps[0], layout.Grain{}
	switch steps[0].Op {
	case layout.OpRoute:
		if warps, bytes := l.routeWarps(k.packRouteBytes); l.routesInPack(warps) {
			p.Step = steps[1]
			return 2, l.pack(warps, bytes)
		}
		return 1, l.route()
	case layout.OpNone:
		return 1, l.queue(k.signal, 1, 0)
	case layout.OpPack:
		return 1, l.pack(0, 0)
	case layout.OpWait:
		return 1, l.wait()
	case layout.OpDeliver:
		return 1, l.copy(&k.deliver, l.waveRows(), p.Call.In|p.Call.Out)
	case layout.OpReturn:
		return 1, l.giveBack()
	case layout.OpRelay:
		return 1, l.sum(&k.relay, l.waveTokens()*int(p.Group.LaneCount), min(p.Call.Terms().TopK, p.Group.NodeSize), 0)
	case layout.OpSum:
		return 1, l.sumAtHome()
	}
	panic(fmt.Sprint("cuda: no such step: ", steps[0].Op))
}

// queue launches a kernel. One that may take the whole GPU gets ready while its
// predecessor ends; under a limit on SMs that would hold more than the limit.
func (l *launcher) queue(k kernel, blocks, sharedBytes int) error {
	launch := (*driver.Context).Launch
	if l.kernels.bulk && l.sms == l.properties.SMs && l.params.Group.Gated == 0 && tune.pdl {
		launch = (*driver.Context).LaunchDependent
	}
	return launch(l.steps, k.function, blocks, k.warps*lanes, k.sharedBytes+sharedBytes, l.stream, mem.BytesOf(&l.params))
}

func (l *launcher) wait() error {
	if l.params.Group.Gated != 0 {
		if err := l.queue(l.kernels.arm, 1, 0); err != nil {
			return err
		}
		if err := l.steps.StreamWaitValue32(l.stream, mem.AddrOf(&l.board.Gate.Open), layout.GateOpen, driver.WaitAtLeast); err != nil {
			return err
		}
	}
	return l.queue(l.kernels.wait, 1, 0)
}

// routeWarps returns how many warps can route in that much shared memory, where
// each has its own counts and a batch of choices, and the bytes that they take.
func (l *launcher) routeWarps(room int) (warps, bytes int) {
	c := &l.params.Call
	each := 4*int(c.Plan.Buckets) + 8*max(int(c.Terms().TopK), lanes)
	warps = min(layout.RouteWarps, room/each, max(l.routeBatches(), 1))
	return warps, warps * each
}

// routeBatches returns the number of turns that one warp would need to route.
func (l *launcher) routeBatches() int {
	c := &l.params.Call
	return ceilDiv(int(c.Plan.Tokens), max(lanes/int(c.Terms().TopK), 1))
}

// routesInPack reports whether one block of the pack should route while the
// others copy rows, which they can if all rows go to this rank's own slot.
func (l *launcher) routesInPack(warps int) bool {
	p := &l.params
	return warps > 0 && l.routeBatches() <= 2*warps && p.Group.Nodes == 1 && p.Call.Waves == 1 &&
		p.Call.Terms().Kind == layout.KindDispatch && l.sms > 1 && tune.fuse
}

func (l *launcher) route() error {
	warps, bytes := l.routeWarps(l.kernels.routeBytes)
	blocks := min(l.sms, layout.RouteBlocks, ceilDiv(l.routeBatches(), warps))
	// A second kernel costs more than a second turn.
	if l.routeBatches() <= 2*warps {
		blocks = 1
	}
	l.params.Grain.RouteWarps = int32(warps)
	if err := l.queue(l.kernels.route, blocks, bytes); err != nil || blocks == 1 {
		return err
	}
	return l.queue(l.kernels.routeJoin, blocks, 4*int(l.params.Call.Plan.Buckets))
}

// waveTokens returns the tokens that one rank has in a wave, at most.
func (l *launcher) waveTokens() int { return int(l.params.Call.Terms().WaveTokens) }

// ownTokens returns the tokens that this rank has in the step's wave.
func (l *launcher) ownTokens() int {
	first, end := l.params.Call.WaveRange(l.params.Step.Wave)
	return end - first
}

// waveRows returns the tokens that all ranks have in a wave, at most.
func (l *launcher) waveRows() int { return l.waveTokens() * int(l.params.Group.Ranks) }

// pack launches a pack, whose first block routes if it is given warps for that.
func (l *launcher) pack(routeWarps, routeBytes int) error {
	c, k := &l.params.Call, &l.kernels.pack
	if c.Terms().Kind == layout.KindCount {
		l.params.Grain = layout.Grain{Pieces: 1}
		return l.queue(k.plain, 1, 0)
	}
	if c.Terms().Cast == layout.CastNone && routeWarps == 0 {
		return l.copy(k, l.ownTokens(), c.In)
	}
	if c.Terms().Cast == layout.CastNone {
		l.cut(layout.PlainPieceBytes, 16, width(c.In, c.Terms().RowBytes))
	} else {
		l.cut(layout.CastPieceBytes, layout.CastPieceBytes, width(c.In, 2*c.Hidden))
	}
	l.params.Grain.RouteWarps = int32(routeWarps)
	routing := min(routeWarps, 1)
	return l.queue(k.plain, min(l.blocks(l.ownTokens())+routing, l.sms), routeBytes)
}

func (l *launcher) giveBack() error {
	c := &l.params.Call
	if terms := c.Terms(); terms.Has(layout.ByExpert) && terms.Has(layout.SumRanks) {
		return l.sum(&l.kernels.returnSums, l.waveRows(), terms.TopK, c.In)
	}
	return l.copy(&l.kernels.returnCopies, l.waveRows(), c.In)
}

func (l *launcher) sumAtHome() error {
	c, m := &l.params.Call, &l.kernels.sum
	terms := c.Terms()
	if terms.Has(layout.SumNodes) || terms.Has(layout.ByExpert) && terms.Has(layout.SumRanks) && c.Options&layout.InPlace != 0 {
		m = &l.kernels.sumNested
	}
	return l.sum(m, l.ownTokens(), layout.Biases+terms.TopK, c.In|c.Out|c.Biases[0]|c.Biases[1])
}

// small reports whether that many rows keep each SM busy so briefly that latency
// counts for more than throughput. Plain loads are then the faster.
func (l *launcher) small(rows int) bool {
	return int64(rows)*int64(l.params.Call.Terms().RowBytes) < int64(l.sms)*tune.small
}

// copy launches a fan-out of at most that many rows. Their addresses outside the
// slots are given as one, combined by OR.
func (l *launcher) copy(m *mover, rows int, addresses mem.Addr) error {
	terms := l.params.Call.Terms()
	k, piece, align := m.plain, layout.PlainPieceBytes, width(addresses, terms.RowBytes)
	if l.kernels.bulk && align == 16 && !l.small(rows) {
		k, piece = m.bulk, layout.BulkPieceBytes
	}
	l.cut(piece, 128, align)
	if m == &l.kernels.returnCopies && terms.Has(layout.ByExpert) && l.small(rows) {
		l.params.Grain.Forks = tune.forks
	}
	return l.queue(k, l.blocks(rows), 0)
}

// sum launches a fan-in into at most that many rows, of that many terms each.
func (l *launcher) sum(m *mover, rows int, terms int32, addresses mem.Addr) error {
	bytes := l.params.Call.Terms().RowBytes
	k, unit, align := m.plain, 16*lanes, width(addresses, bytes)
	if m == &l.kernels.returnSums || m == &l.kernels.sumNested {
		unit *= 2
	}
	if l.kernels.bulk && align == 16 && terms <= lanes && !l.small(rows) {
		k, unit = m.bulk, layout.SumChunkBytes
	}
	// Rows stay whole unless that would leave warps idle, or with uneven shares.
	turns := tune.turns
	if l.small(rows) {
		turns = 1
	}
	pieces := max(turns*l.sms*k.warps/max(rows, 1), 1)
	l.cut(mem.Align(ceilDiv(int(bytes), pieces), unit), unit, align)
	return l.queue(k, l.blocks(rows), 0)
}

// cut divides a row into pieces of about equal size, which is a multiple of unit
// and at most limit.
func (l *launcher) cut(limit, unit int, width int32) {
	bytes := int(l.params.Call.Terms().RowBytes)
	size := mem.Align(ceilDiv(bytes, ceilDiv(bytes, limit)), unit)
	l.params.Grain = layout.Grain{PieceBytes: int32(size), Pieces: int32(ceilDiv(bytes, size)), Width: width, Forks: 1}
}

// blocks returns the blocks for that many rows, once they have been cut.
func (l *launcher) blocks(rows int) int {
	return min(max(rows*int(l.params.Grain.Pieces), 1), l.sms)
}

// width returns the widest access, up to 16 bytes, that suits rows of that size
// at those addresses.
func width(addresses mem.Addr, rowBytes int32) int32 {
	bits := int32(addresses) | rowBytes | 16
	return bits & -bits
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }

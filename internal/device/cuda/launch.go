package cuda

import (
	"cmp"
	"fmt"
	"math/bits"

	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// launcher picks the kernel and the tiling for each step of the call in params.
// None of its choices changes a result.
type launcher struct {
	*Device
	stream driver.Stream
	call   allotment
	// sms is what the next kernel may take.
	sms int
	// overlaps is set if the parts of a wave can run at the same time.
	overlaps bool
	// streams is set if rows are used while others of their message are on the network.
	streams bool
	// follows is set once a step has been queued.
	follows bool
	// held is the SMs of a deliver, a relay or a sum that starts before its wait has ended, or 0.
	held int
}

// launch queues the first of the steps, or the first two as one kernel, and
// returns how many it took.
func (l *launcher) launch(steps []layout.Step) (int, error) {
	p, k := &l.params, l.kernels
	if !l.arrange(steps) {
		return 1, nil
	}
	switch steps[0].Op {
	case layout.OpRoute:
		if steps[1].Part == layout.PartWhole && l.routesInPack() {
			l.arrange(steps[1:])
			return 2, l.pack(l.routeBatches() + 1)
		}
		return 1, l.route()
	case layout.OpNone:
		return 1, l.signal()
	case layout.OpPack:
		return 1, l.pack(0)
	case layout.OpClaim:
		return 1, l.queue(k.claim, 1, 0)
	case layout.OpWait:
		return 1, l.wait()
	case layout.OpDeliver:
		return 1, l.copy(&k.deliver, l.waveRows(), p.Call.In|p.Call.Out)
	case layout.OpReturn:
		return 1, l.returnRows()
	case layout.OpRelay:
		return 1, l.sum(&l.summers().relay, l.waveTokens()*int(p.Group.ChannelCount), min(p.Call.Signature().TopK, p.Group.NodeSize), 0)
	case layout.OpSum:
		return 1, l.sumAtSource()
	}
	panic(fmt.Sprint("cuda: no such step: ", steps[0].Op))
}

// launchesDependents reports whether a kernel can start before its predecessor has ended.
func (d *Device) launchesDependents() bool { return d.kernels.bulk && d.params.Group.Gated == 0 }

// start launches a kernel, which on Hopper gets ready while its predecessor ends.
func (d *Device) start(k kernel, blocks, sharedBytes int, s driver.Stream, argument []byte) error {
	launch := (*driver.Context).Launch
	if d.launchesDependents() {
		launch = (*driver.Context).LaunchDependent
	}
	return launch(d.steps, k.function, blocks, k.warps*lanes, k.sharedBytes+sharedBytes, s, argument)
}

func (l *launcher) queue(k kernel, blocks, sharedBytes int) error {
	if k.oneNode != (driver.Function{}) && l.params.OneNode() {
		if k.function = k.oneNode; l.params.Simple() {
			k.function = k.simple
		}
	}
	return l.start(k, blocks, sharedBytes, l.stream, mem.BytesOf(&l.params))
}

// signal launches a step that moves no rows. If it has ids to compare with the
// plan's, it takes a thread for each.
func (l *launcher) signal() error {
	c, blocks := &l.params.Call, 1
	if c.IDs != 0 {
		blocks = min(ceilDiv(int(c.Plan.Tokens*c.Signature().TopK), lanes), l.sms)
	}
	return l.queue(l.kernels.signal, max(blocks, 1), 0)
}

func (l *launcher) wait() error {
	if l.params.Group.Gated != 0 {
		if err := l.queue(l.kernels.arm, 1, 0); err != nil {
			return err
		}
		if err := l.steps.StreamWaitValue32(l.stream, mem.AddrOf(&l.control.Gate.Open), layout.GateOpen, driver.WaitAtLeast); err != nil {
			return err
		}
	}
	k, signature := l.kernels.wait, l.params.Call.Signature()
	if l.streams || l.call.small && signature.Kind != layout.KindCombine && !signature.Has(layout.SumRanks) {
		k.warps = layout.OffsetWarps
	}
	return l.queue(k, 1, 0)
}

// routeWarps returns how many warps can route in one block, where
// each has its own counts and the choices of a wide token, and the bytes that they take.
func (l *launcher) routeWarps() (warps, bytes int) {
	c := &l.params.Call
	each := 4 * int(c.Plan.Buckets)
	if topK := int(c.Signature().TopK); topK > lanes {
		each += topK * layout.ChosenBytes
	}
	warps = min(layout.RouteWarps, (l.kernels.routeBytes-16)/each, max(l.routeBatches(), 1))
	return warps, mem.Align(warps*each, 16)
}

// batchTokens returns the number of tokens that a warp routes at once.
func (l *launcher) batchTokens() int { return max(lanes/int(l.params.Call.Signature().TopK), 1) }

// routeBatches returns the number of turns that one warp would need to route.
func (l *launcher) routeBatches() int {
	return ceilDiv(int(l.params.Call.Plan.Tokens), l.batchTokens())
}

// routeWith has that many blocks route, each with that many warps.
func (l *launcher) routeWith(blocks, warps int) {
	l.params.Tiling.RouteWarps = int32(warps)
	l.params.Tiling.RouteTokens = int32(ceilDiv(l.routeBatches(), blocks*warps) * l.batchTokens())
}

// routesInPack reports whether some blocks of the pack should route while the
// others copy rows, which they can if all rows go to this rank's own slot. Only the
// route's own kernel compares ids with a routing map.
func (l *launcher) routesInPack() bool {
	p := &l.params
	signature := p.Call.Signature()
	return l.call.whole && p.Call.Geometry.MapWords == 0 && l.routeBatches() <= 2*layout.RouteWarps && signature.TopK <= lanes && 4*p.Call.Plan.Buckets <= packSharedBytes &&
		p.Group.Nodes == 1 && p.Call.Waves == 1 && signature.Kind == layout.KindDispatch && (p.Call.RoutingMap == 0 || signature.Has(layout.ByRoutingMap))
}

func (l *launcher) route() error {
	warps, bytes := l.routeWarps()
	blocks := min(l.sms, layout.RouteBlocks, ceilDiv(l.routeBatches(), warps))
	// A second kernel costs more than a second turn.
	if l.routeBatches() <= 2*warps {
		blocks = 1
	}
	l.routeWith(blocks, warps)
	if err := l.queue(l.kernels.route, blocks, bytes); err != nil || blocks == 1 {
		return err
	}
	return l.queue(l.kernels.routeJoin, blocks, 4*int(l.params.Call.Plan.Buckets))
}

// waveTokens returns the tokens that one rank has in a wave, at most.
func (l *launcher) waveTokens() int { return int(l.params.Call.Signature().WaveTokens) }

// ownTokens returns the tokens that this rank has in the step's wave.
func (l *launcher) ownTokens() int {
	first, end := l.params.Call.WaveRange(l.params.Step.Wave)
	return end - first
}

// waveRows returns the tokens that all ranks have in a wave, at most.
func (l *launcher) waveRows() int { return l.waveTokens() * int(l.params.Group.Ranks) }

// pack launches a pack, in which that many blocks route.
func (l *launcher) pack(routers int) error {
	c, k := &l.params.Call, &l.kernels.pack
	if c.Signature().Kind == layout.KindCount {
		l.params.Tiling.Pieces = 1
		return l.queue(k.plain, 1, 0)
	}
	if c.Signature().Cast == layout.CastNone && routers == 0 {
		return l.copy(k, l.ownTokens(), c.In)
	}
	if c.Signature().Cast == layout.CastNone {
		l.cut(layout.PlainPieceBytes, 16, width(c.In, c.Signature().RowBytes))
	} else {
		piece := c.Format.RowBytes(layout.CastPieceValues)
		l.cut(piece, piece, width(c.In, 2*c.Hidden))
	}
	if routers == 0 && c.Format.Bits == 4 {
		return l.queue(l.kernels.packCastFP4, l.blocks(l.ownTokens()), 0)
	} else if routers == 0 {
		return l.queue(l.kernels.packCast, l.blocks(l.ownTokens()), 0)
	}
	l.params.Tiling.Routers = int32(routers)
	movers := min(l.blocks(l.ownTokens()), max(l.sms-routers, (l.sms+1)/2))
	if c.Signature().Has(layout.Direct) {
		movers = 0 // The entries have no room for rows, which the next step pushes.
	}
	return l.queue(l.kernels.routeAndPack, routers+movers, mem.Align(4*int(c.Plan.Buckets), 16))
}

// summers returns the fan-ins for the call's type of row.
func (l *launcher) summers() *summers {
	if l.params.Call.Signature().Element == layout.ElementBF16 {
		return &l.kernels.bf16
	}
	return &l.kernels.ieee
}

func (l *launcher) returnRows() error {
	c := &l.params.Call
	if signature := c.Signature(); signature.Has(layout.ByExpert) && signature.Has(layout.SumRanks) {
		return l.sum(&l.summers().returnSums, l.waveRows(), signature.TopK, c.In)
	}
	if signals := &c.InputSignals; signals.Words != 0 {
		// The kernel that raises the signals needs all other SMs, so no later one may start meanwhile.
		t := &l.params.Tiling
		l.sms, l.opened, t.Leads, t.Chunks, t.Small = min(cmp.Or(int(signals.SMs), usualSMs), l.call.sms), 0, 0, 0, 0
		return l.copy(&l.kernels.returnFinished, l.waveRows(), c.In)
	}
	return l.copy(&l.kernels.returnCopies, l.waveRows(), c.In)
}

func (l *launcher) sumAtSource() error {
	c, m := &l.params.Call, &l.kernels.sum
	signature := c.Signature()
	if c.Addends != 0 {
		const unit = 2 * 16 * lanes
		l.cut(4*unit, unit, width(c.In|c.Out, signature.RowBytes))
		return l.queue(l.kernels.sumAddends, l.blocks(l.ownTokens()), 0)
	}
	byNode, ownExperts := signature.Has(layout.SumRanks) && signature.Has(layout.SumNodes), signature.Has(layout.ByExpert) && signature.Has(layout.SumRanks) && c.Options&layout.InPlace != 0
	switch {
	case byNode && ownExperts || signature.Element != layout.ElementBF16:
		m = &l.summers().sumNested
	case byNode || ownExperts:
		m = &l.kernels.sumGrouped
	}
	return l.sum(m, l.ownTokens(), layout.Biases+signature.TopK, c.In|c.Out|c.Biases[0]|c.Biases[1])
}

// copy launches a fan-out of at most that many rows. Their addresses outside the
// slots are given as one, combined by OR.
func (l *launcher) copy(m *mover, rows int, addresses mem.Addr) error {
	signature := l.params.Call.Signature()
	k, piece, align := m.plain, 2*layout.PlainPieceBytes, width(addresses, signature.RowBytes)
	if l.kernels.bulk && align == 16 {
		k, piece = m.bulk, layout.BulkPieceBytes
	}
	l.cut(piece, 128, align)
	if m == &l.kernels.deliver && l.params.Call.Geometry.MapWords != 0 {
		// That many entries have about one for this rank.
		l.params.Tiling.EntryShift = int32(min(bits.Len32(uint32(l.params.Group.Ranks/signature.TopK))-1, 5))
	}
	if m == &l.kernels.returnCopies && signature.Has(layout.ByExpert) && l.call.small {
		l.params.Tiling.Forks = 2
	}
	return l.queue(k, l.blocks(rows), 0)
}

// sum launches a fan-in into at most that many rows, of that many terms each.
func (l *launcher) sum(m *mover, rows int, terms int32, addresses mem.Addr) error {
	bytes, returning := l.params.Call.Signature().RowBytes, m == &l.summers().returnSums
	k, unit, align := m.plain, 16*lanes, width(addresses, bytes)
	if returning || m == &l.summers().sumNested || m == &l.kernels.sumGrouped {
		unit *= 2
	}
	// Plain loads have all of a few tokens' terms in flight sooner.
	if l.kernels.bulk && align == 16 && terms <= lanes && (returning || !l.call.small || l.held > 0) {
		k, unit = m.bulk, layout.SumChunkBytes
	}
	// Rows stay whole unless that would give a warp too few turns to even out.
	turns := 8
	if l.call.small {
		turns = 1
		if returning && l.held > 0 {
			turns = 3
		}
	}
	warps := turns * l.sms * k.warps
	pieces := max((warps+rows/2)/max(rows, 1), 1)
	if (l.overlaps || l.streams) && l.call.whole && returning {
		// The link stands idle during each warp's first piece, and the sum during its last.
		pieces = max(pieces, ceilDiv(int(bytes), 4*layout.SumChunkBytes))
	}
	l.cut(mem.Align(ceilDiv(int(bytes), pieces), unit), unit, align)
	return l.queue(k, l.blocks(rows), 0)
}

// cut divides a row into pieces of about equal size, which is a multiple of unit
// and at most limit.
func (l *launcher) cut(limit, unit int, width int32) {
	bytes := int(l.params.Call.Signature().RowBytes)
	size := mem.Align(ceilDiv(bytes, ceilDiv(bytes, limit)), unit)
	g := &l.params.Tiling
	g.PieceBytes, g.Pieces, g.Width, g.Forks = int32(size), int32(ceilDiv(bytes, size)), width, 1
}

// blocks returns the blocks for that many rows, once they have been cut.
func (l *launcher) blocks(rows int) int {
	return min(max(rows*int(l.params.Tiling.Pieces), 1), l.sms)
}

// width returns the widest access, up to 16 bytes, that suits rows of that size
// at those addresses.
func width(addresses mem.Addr, rowBytes int32) int32 {
	bits := int32(addresses) | rowBytes | 16
	return bits & -bits
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }

package cuda

import (
	"slices"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// Which kernels of a call run at the same time, and on how many SMs.
//
// All of them go on one stream. On Hopper a kernel may let the next one start before it ends, and
// that one need not wait for it. This works the same in a graph, and with one hardware queue.

// returnChunks is the number of chunks in which a return says how far it has got.
const returnChunks = 24

// fewestStreamingSMs has room for a return, a wait and a relay at once.
const fewestStreamingSMs = 4

// newLauncher returns the launcher for some steps of the call in params.
func (d *Device) newLauncher(stream driver.Stream, steps []layout.Step, q device.Queue) launcher {
	g, c := &d.params.Group, &d.params.Call
	l := launcher{Device: d, stream: stream, call: d.share.allot(c, int(g.Ranks), q)}
	signature := c.Signature()
	combine := signature.Kind == layout.KindCombine
	inBulk := width(c.In|c.Out|c.Biases[0]|c.Biases[1], signature.RowBytes) == 16 && layout.Biases+signature.TopK <= lanes
	mayHold := d.launchesDependents() && inBulk && g.Nodes == 1 && g.Shrinks == 0 && !signature.Has(layout.Direct) &&
		c.Header.Fixed.Fault.Code == layout.FaultNone && signature.Kind != layout.KindCount
	switch {
	case g.Streams != 0:
		l.streams = d.launchesDependents() && l.call.sms >= fewestStreamingSMs && c.Waited == 0 && !signature.Has(layout.Direct|layout.Forward) &&
			c.Header.Fixed.Fault.Code == layout.FaultNone && signature.Kind != layout.KindCount &&
			(combine && inBulk || !combine && c.Geometry.EntriesAt <= layout.FirstPieceBytes)
		if l.streams && combine {
			l.call.small, l.held = false, l.call.sms/4
			// If ranks share the GPU, the last one to call must still find an SM.
			l.streams = (l.held+1)*(d.share.sharers-1) < d.share.sms
		}
	case slices.ContainsFunc(steps, func(s layout.Step) bool { return s.Part != layout.PartWhole }):
		l.call.small = false
		l.overlaps = d.launchesDependents() && l.call.linkSMs > 0 && (inBulk || !combine) && c.InputSignals.Words == 0
		// If ranks share the GPU, the last one to call must still find an SM.
		roomy := (l.call.linkSMs+1)*(d.share.sharers-1) < d.share.sms
		if l.overlaps && mayHold && roomy && slices.ContainsFunc(steps, func(s layout.Step) bool { return s.Op == layout.OpPack && s.Part == layout.PartRest }) {
			l.held = l.call.linkSMs
		}
	case l.call.small && mayHold && d.share.linkRate > 0 && !q.Overlaps && c.Waves == 1 && c.Waited == 0 && c.Addends == 0:
		// They are held for as long as another rank is late, so other streams keep the rest.
		if l.held = l.call.sms * 3 / 10; combine {
			l.held = l.call.sms * 6 / 10
		}
	}
	return l
}

// arrange chooses the SMs for the first of the steps, and the kernels that it runs beside. It
// returns false if the step has nothing to do.
func (l *launcher) arrange(steps []layout.Step) bool {
	p, step := &l.params, steps[0]
	p.Step, p.Tiling, l.sms = step, layout.Tiling{Width: 16}, l.call.sms
	t, combine := &p.Tiling, p.Call.Signature().Kind == layout.KindCombine
	t.Small, t.Leads = flag(l.call.small), flag(l.call.small && step.Op != layout.OpWait)
	t.Opens, t.Hurries = flag(step.Signals&layout.SignalOpened != 0), flag(l.alone())
	switch {
	case l.streams:
		l.arrangeStream(step)
		l.follows = true
	case p.Group.Nodes > 1:
	case l.overlaps && combine:
		return l.arrangeCombine(steps)
	case l.overlaps:
		l.arrangeDispatch(steps)
	case step.Part != layout.PartWhole && combine:
		p.Step.Part = layout.PartWhole
		return step.Part != layout.PartEarly || step.Op != layout.OpSum
	case step.Part != layout.PartWhole:
		t.EarlyTokens = p.Call.Signature().WaveTokens
	case l.held == 0 || step.Op == layout.OpRoute:
	case step.Op == layout.OpWait:
		// A dispatch's wait needs the plan that its pack may be making.
		t.Leads, t.Beside = 1, flag(combine)
	case step.Signals != 0:
		l.sms, t.Opens = max(l.sms-l.held-1, 1), 1
	default:
		l.sms, t.Preloads = l.held, 1
	}
	return true
}

// arrangeDispatch is arrange for a dispatch whose waves have two parts. Blocks that wait for
// their predecessor keep their SMs from others, so under a limit a kernel leads only if the
// next one runs beside it.
func (l *launcher) arrangeDispatch(steps []layout.Step) {
	p, step, whole := &l.params, steps[0], l.call.whole
	t := &p.Tiling
	if step.Op == layout.OpPack {
		t.EarlyTokens = int32(l.share.earlyTokens(&p.Call, int(p.Group.Ranks), l.ownTokens(), l.call))
	}
	switch {
	case step.Op == layout.OpRoute:
		t.Leads = flag(whole)
	case step.Op == layout.OpPack && step.Part == layout.PartEarly:
		if t.Opens, t.Leads, t.Small = flag(l.held > 0), flag(whole), flag(whole); whole {
			l.sms -= l.held
		}
	case step.Op == layout.OpWait && step.Part == layout.PartWhole:
		t.Leads = flag(l.held > 0)
	case step.Op == layout.OpDeliver && step.Part == layout.PartEarly:
		if t.Preloads, t.Leads = flag(l.held > 0), flag(whole); steps[1].Op == layout.OpPack {
			l.sms, t.Leads = l.call.linkSMs, 1
		}
	case step.Op == layout.OpPack && step.Part == layout.PartRest:
		l.sms, t.Beside, t.Leads = l.sms-l.call.linkSMs, 1, flag(whole)
	case step.Part == layout.PartRest:
		t.Beside = flag(whole)
	}
}

// arrangeCombine is arrange for a combine whose waves have two parts.
func (l *launcher) arrangeCombine(steps []layout.Step) bool {
	p, step, whole := &l.params, steps[0], l.call.whole
	t, last := &p.Tiling, step.Wave == p.Call.Waves-1
	switch {
	case step.Op == layout.OpReturn:
		l.sms, t.Opens, t.Leads, t.Chunks, t.EarlierWaves = l.call.linkSMs, 1, 1, returnChunks, 1
		t.Preloads = flag(whole && step.Wave > 0)
	case step.Op == layout.OpWait:
		// The next return holds its SMs for as long as a rank is late, so no other rank may need them.
		t.Beside, t.Leads = flag(whole), flag(l.alone() && !last && steps[1].Op == layout.OpReturn)
	case step.Part == layout.PartEarly:
		l.sms, t.Beside, t.Leads, t.Finishes = l.sms-l.call.linkSMs, 1, flag(whole), flag(whole && last)
	case len(steps) == 2:
		// The last sum takes the rest of both waves.
		return false
	default:
		if t.EarlierWaves = flag(last); whole && last {
			// It has work only if the early sum has given up, and is ready sooner on the return's SMs.
			l.sms = max(l.call.linkSMs-1, 1)
		}
	}
	return true
}

// alone reports whether the call may keep SMs that it does not use yet.
func (l *launcher) alone() bool { return l.call.whole && l.share.sharers <= 1 }

// arrangeStream is arrange for a call between nodes in which a deliver or a relay runs beside its wait.
func (l *launcher) arrangeStream(step layout.Step) {
	p, combine := &l.params, l.params.Call.Signature().Kind == layout.KindCombine
	t := &p.Tiling
	t.Leads = 0
	switch {
	case step.Op == layout.OpRoute || step.Op == layout.OpPack:
		t.Small, t.Leads = flag(l.call.whole && l.ownTokens()*int(p.Call.Signature().RowBytes) < l.sms*smallBytes/8), flag(l.alone())
	case step.Op == layout.OpReturn:
		// One block opens the messages. The fewer rows are in flight, the sooner the first ones land.
		if l.sms, t.Leads, t.Chunks = l.sms-l.held-1, 1, returnChunks; l.call.whole {
			l.sms = min(l.sms, l.call.linkSMs+1)
		}
		l.opened = p.Call.Serial
	case step.Op == layout.OpRelay:
		l.sms, t.Streams, t.Beside = l.held, 1, 1
	case step.Op == layout.OpDeliver:
		l.sms, t.Streams, t.Beside, t.Preloads, t.Leads = l.sms-2, 1, 1, 1, flag(l.alone())
	case step.Op == layout.OpSum:
		// The kernels before it may still need their SMs.
		if l.alone() {
			l.sms, t.Streams, t.Beside, t.Preloads = max(l.sms-l.call.linkSMs-3, 1), 1, 1, 1
		}
	case step.Scope == layout.ScopeAll:
		t.Streams, t.Beside = flag(!combine || l.alone()), flag(combine && l.alone() && l.follows)
	case step.Scope != layout.ScopeHeaders:
		t.Streams, t.Beside = 1, flag(l.opened == p.Call.Serial)
	}
}

func flag(on bool) int32 {
	if on {
		return 1
	}
	return 0
}

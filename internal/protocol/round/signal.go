package round

import (
	"sort"
	"sync/atomic"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// Fault returns this rank's reason to refuse the call, if it has one.
func Fault(g *layout.Group, c *layout.Call) layout.Fault {
	if fault := c.Header.Fixed.Fault; fault.Code != layout.FaultNone {
		return fault
	}
	switch head, active := c.Plan.Head.At(0), &g.ControlBlock.At(0).ActiveMask; {
	case head.Fault.Code != layout.FaultNone:
		return head.Fault
	case head.ActiveMask != active.Number:
		return layout.Fault{Code: layout.FaultStale}
	case c.Geometry.Channels < active.Channels:
		return layout.Fault{Code: layout.FaultCramped}
	case head.Dispatched == 0 && c.Signature().Kind == layout.KindCombine:
		return layout.Fault{Code: layout.FaultUndispatched}
	}
	return layout.Fault{}
}

// Sound reports whether this rank's plan can be trusted to send a wave. Later
// waves are sent only if no rank refused the first.
func Sound(g *layout.Group, c *layout.Call, wave int32) bool {
	return wave > 0 || Fault(g, c).Code == layout.FaultNone
}

// write completes the call's header at the given place.
func write(to *layout.Header, g *layout.Group, c *layout.Call) {
	to.Fixed = c.Header.Fixed
	if to.Fixed.Fault.Code == layout.FaultReason {
		to.Reason = c.Header.Reason
		return
	}
	to.Fixed.Fault = Fault(g, c)
	to.Fixed.Plan = c.Plan.Head.At(0).Name
}

// Post gives the call's header for a round to every rank of the node, and
// calls wake on each word that a host thread sleeps on.
func Post(g *layout.Group, c *layout.Call, signals layout.Signals, r layout.Round, wake func(*uint32)) {
	for _, member := range g.Members.Slice(int(g.NodeSize)) {
		// A rank that has been evicted got no rows, so it must not think that it has.
		if g.ControlBlock.At(0).ActiveMask.Excluded.Has(int(member)) {
			continue
		}
		mailbox := g.Peers.At(int(member)).Post.At(r.Slot())
		write(&mailbox.Header, g, c)
		atomic.StoreUint32(&mailbox.Settled, 0)
		if atomic.LoadUint32(&mailbox.Ready) != 0 {
			atomic.StoreUint32(&mailbox.Ready, 0)
		}
		if g.Nodes > 1 {
			Announce(mailbox, &mailbox.Opened, r, wake)
		}
		if signals&layout.SignalOpened == 0 {
			Announce(mailbox, &mailbox.Tag, r, wake)
		}
	}
}

// Release gives SignalRelayed to the proxy and to every rank of the node.
func Release(g *layout.Group, r layout.Round, wake func(*uint32)) {
	control := g.ControlBlock.At(0)
	atomic.StoreUint32(&control.Relayed[r.Slot()], r.Tag())
	for _, member := range g.Members.Slice(int(g.NodeSize)) {
		if mailbox := g.Peers.At(int(member)).Post.At(r.Slot()); !control.ActiveMask.Excluded.Has(int(member)) {
			Announce(mailbox, &mailbox.Tag, r, wake)
		}
	}
}

// Settle gives SignalSettled to every rank of the node.
func Settle(g *layout.Group, r layout.Round, wake func(*uint32)) {
	for _, member := range g.Members.Slice(int(g.NodeSize)) {
		mailbox := g.Peers.At(int(member)).Post.At(r.Slot())
		Announce(mailbox, &mailbox.Settled, r, wake)
	}
}

// Announce stores a round's tag in one of the mailbox's words.
func Announce(mailbox *layout.Mailbox, word *uint32, r layout.Round, wake func(*uint32)) {
	atomic.StoreUint32(word, r.Tag())
	if atomic.LoadUint32(&mailbox.Sleepers) != 0 {
		wake(word)
	}
}

// Ring writes a wave's send descriptor for every link, and rings the proxy's doorbell.
func Ring(g *layout.Group, c *layout.Call, step layout.Step, r layout.Round) {
	signature, sound := c.Signature(), Sound(g, c, step.Wave)
	slot := int64(r.Slot()) * g.WireBytes
	outward := sound && signature.Kind != layout.KindCombine
	routed := outward && c.Plan.Routes != 0
	if routed && c.Plan.Head.At(0).Name == 0 {
		takeRoutes(g, c)
	}
	for i, link := range g.Links.Slice(int(g.LinkCount)) {
		d := g.SendDescriptors.At(i*layout.Slots + r.Slot())
		write(&d.Header, g, c)
		d.Lead, d.Runs, d.ChunkBytes = layout.Run{}, [2]layout.Run{}, 0
		if routed {
			d.Header.Fixed.Route = *g.OwnRoute(c, link.Node)
		}
		switch {
		case outward && link.MyChannel >= 0 && (!routed || d.Header.Fixed.Route.Relay() == int(link.Rank)):
			d.Runs[0] = packetRun(g, c, link, step.Wave)
		case sound && !outward && link.Channel >= 0 && link.Channel < c.Geometry.Channels:
			d.Runs = returnRuns(c, link, step.Wave)
		}
		if sound && signature.RelaysWeigh() && link.MyChannel >= 0 {
			d.Lead = weightsRun(g, c, link)
		}
		for _, run := range [...]*layout.Run{&d.Lead, &d.Runs[0], &d.Runs[1]} {
			run.From += slot
			run.To += slot
		}
	}
	control, hold := g.ControlBlock.At(0), layout.HoldNone
	switch {
	case step.Signals&layout.SignalDeferred != 0:
		hold = layout.HoldDeferred
	case step.Signals&layout.SignalOpened != 0:
		hold = layout.HoldRelay
	case signature.Has(layout.Forward):
		hold = layout.HoldNode
	}
	control.Holds[r.Slot()] = hold
	atomic.StoreUint32(&control.Doorbells[r.Slot()], r.Tag())
}

// weightsRun covers the weights for a relay.
func weightsRun(g *layout.Group, c *layout.Call, link layout.Link) layout.Run {
	geometry := &c.Geometry
	rows := min(*c.Plan.Counts.At(c.Signature().ReturnBucket(g, int(link.Node))), geometry.BlockRows)
	return layout.Run{
		From:  layout.Other(link.Node, g.Node)*geometry.StagingBytes + geometry.LeadAt,
		To:    geometry.OutAt + int64(link.MyChannel)*geometry.StagingBytes + geometry.LeadAt,
		Bytes: 4 * int64(rows),
	}
}

// packetRun covers the packet for a relay. Only the first wave needs the counts.
func packetRun(g *layout.Group, c *layout.Call, link layout.Link, wave int32) layout.Run {
	geometry := &c.Geometry
	first, end := PackedWindow(g, c, int(link.Node), wave)
	var skip int64
	if wave > 0 {
		skip = int64(geometry.PacketAt)
	}
	return layout.Run{
		From:  geometry.OutAt + layout.Other(link.Node, g.Node)*geometry.StagingBytes + skip,
		To:    int64(link.MyChannel)*geometry.StagingBytes + skip,
		Bytes: int64(geometry.EntriesAt) + int64(end-first)*int64(geometry.Far.Stride) - skip,
	}
}

// returnRuns cover a wave's rows in a relay channel's ring, which may wrap once.
func returnRuns(c *layout.Call, link layout.Link, wave int32) [2]layout.Run {
	geometry := &c.Geometry
	relayed, first, end := RelayedWindow(c, int(link.Channel), wave)
	if first == end {
		return [2]layout.Run{}
	}
	start, rows, ring := int64(first), int64(end-first), int64(c.Signature().WaveTokens)
	if c.Signature().Has(layout.Forward) {
		last := relayed.At(end - 1)
		start, ring = int64(relayed.At(first).ReturnAt), int64(geometry.BlockRows)
		rows = int64(last.ReturnAt+last.Returns) - start
	}
	start %= ring
	from := geometry.OutAt + int64(link.Channel)*geometry.StagingBytes
	to := int64(link.MyStaging) * geometry.StagingBytes
	stride, before := int64(geometry.ReturnStride), min(rows, ring-start)
	return [2]layout.Run{
		{From: from + start*stride, To: to + start*stride, Bytes: before * stride},
		{From: from, To: to, Bytes: (rows - before) * stride},
	}
}

// window returns the range of a wave among n entries that lie stride words
// apart and begin with ascending token numbers, counted from origin.
func window(c *layout.Call, wave int32, entries mem.Ptr[int32], n, stride, origin int) (first, end int) {
	if c.Waves == 1 && c.Signature().Kind != layout.KindCount {
		return 0, n
	}
	before := func(wave int32) int {
		token := origin + int(wave)*int(c.Signature().WaveTokens)
		return sort.Search(n, func(i int) bool { return int(*entries.At(i * stride)) >= token })
	}
	return before(wave), before(wave + 1)
}

// PackedWindow returns a wave's range among this rank's tokens for another node.
func PackedWindow(g *layout.Group, c *layout.Call, node int, wave int32) (first, end int) {
	n := *c.Plan.Counts.At(c.Signature().NodeBucket(g, node))
	return window(c, wave, c.Plan.Packed.Add(node*int(c.Plan.Tokens)), int(n), 1, 0)
}

// RelayedWindow returns the tokens of a relay channel, and a wave's range among them.
func RelayedWindow(c *layout.Call, channel int, wave int32) (relayed mem.Ptr[layout.Relayed], first, end int) {
	base := int(*c.Plan.ChannelBases.At(channel))
	relayed = c.Plan.Relayed.Add(base)
	words := int(mem.SizeOf[layout.Relayed]() / 4)
	first, end = window(c, wave, mem.Ptr[int32](relayed), int(*c.Plan.ChannelBases.At(channel + 1))-base, words, 0)
	return relayed, first, end
}

// ArrivalWindow returns the range of the arrivals from a source in a wave.
func ArrivalWindow(c *layout.Call, source int, wave int32) (first, end int) {
	p := &c.Plan
	base, words := int(*p.Bases.At(source)), int(p.ArrivalWords)
	first, end = window(c, wave, p.Arrivals.Add(base*words), int(*p.Bases.At(source + 1))-base, words, source*int(p.Pitch))
	return base + first, base + end
}

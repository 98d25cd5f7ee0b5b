package round

import (
	"sort"
	"sync/atomic"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// Fault returns this rank's reason to refuse the call, if it has one.
func Fault(g *layout.Group, c *layout.Call) layout.Fault {
	if fault := c.Letter.Header.Fault; fault.Code != layout.FaultNone {
		return fault
	}
	switch head, roster := c.Plan.Head.At(0), &g.Board.At(0).Roster; {
	case head.Fault.Code != layout.FaultNone:
		return head.Fault
	case head.Roster != roster.Number:
		return layout.Fault{Code: layout.FaultStale}
	case c.Geometry.Lanes < roster.Lanes:
		return layout.Fault{Code: layout.FaultCramped}
	case head.Dispatched == 0 && c.Terms().Kind == layout.KindCombine:
		return layout.Fault{Code: layout.FaultUndispatched}
	}
	return layout.Fault{}
}

// Sound reports whether this rank's plan can be trusted to send a wave. Later
// waves are sent only if no rank refused the first.
func Sound(g *layout.Group, c *layout.Call, wave int32) bool {
	return wave > 0 || Fault(g, c).Code == layout.FaultNone
}

// write completes the call's letter at the given place.
func write(to *layout.Letter, g *layout.Group, c *layout.Call) {
	to.Header = c.Letter.Header
	if to.Header.Fault.Code == layout.FaultReason {
		to.Reason = c.Letter.Reason
		return
	}
	to.Header.Fault = Fault(g, c)
	to.Header.Plan = c.Plan.Head.At(0).Name
}

// Post gives the call's letter for a round to every rank of the node, and
// calls wake on each word that a host thread sleeps on.
func Post(g *layout.Group, c *layout.Call, r layout.Round, wake func(*uint32)) {
	for _, member := range g.Members.Slice(int(g.NodeSize)) {
		// A rank that has been struck off got no rows, so it must not think that it has.
		if g.Board.At(0).Roster.Unheard.Has(int(member)) {
			continue
		}
		mail := g.Peers.At(int(member)).Post.At(r.Slot())
		write(&mail.Letter, g, c)
		atomic.StoreUint32(&mail.Settled, 0)
		Announce(mail, &mail.Tag, r, wake)
	}
}

// Settle tells every rank of the node that this one is done with shared buffers.
func Settle(g *layout.Group, r layout.Round, wake func(*uint32)) {
	for _, member := range g.Members.Slice(int(g.NodeSize)) {
		mail := g.Peers.At(int(member)).Post.At(r.Slot())
		Announce(mail, &mail.Settled, r, wake)
	}
}

// Announce stores a round's tag in one of the mail's two words.
func Announce(mail *layout.Mail, word *uint32, r layout.Round, wake func(*uint32)) {
	atomic.StoreUint32(word, r.Tag())
	if atomic.LoadUint32(&mail.Sleepers) != 0 {
		wake(word)
	}
}

// Ring writes a wave's waybill for every link, and rings the proxy's bell.
func Ring(g *layout.Group, c *layout.Call, wave int32, r layout.Round) {
	terms, sound := c.Terms(), Sound(g, c, wave)
	slot := int64(r.Slot()) * g.WireBytes
	outward := sound && terms.Kind != layout.KindCombine
	routed := outward && c.Plan.Routes != 0
	if routed && c.Plan.Head.At(0).Name == 0 {
		takeRoutes(g, c)
	}
	for i, link := range g.Links.Slice(int(g.LinkCount)) {
		bill := g.Waybills.At(i*layout.Slots + r.Slot())
		write(&bill.Letter, g, c)
		bill.Runs = [2]layout.Run{}
		if routed {
			bill.Letter.Header.Route = *g.OwnRoute(c, link.Node)
		}
		switch {
		case outward && link.MyLane >= 0 && (!routed || bill.Letter.Header.Route.Relay() == int(link.Rank)):
			bill.Runs[0] = parcelRun(g, c, link, wave)
		case sound && !outward && link.Lane >= 0 && link.Lane < c.Geometry.Lanes:
			bill.Runs = returnRuns(g, c, link, wave)
		}
		for j := range bill.Runs {
			bill.Runs[j].From += slot
			bill.Runs[j].To += slot
		}
	}
	board := g.Board.At(0)
	board.AfterNode[r.Slot()] = uint32(terms.Flags & layout.Forward)
	atomic.StoreUint32(&board.Bells[r.Slot()], r.Tag())
}

// parcelRun covers the parcel for a relay. Only the first wave needs the counts.
func parcelRun(g *layout.Group, c *layout.Call, link layout.Link, wave int32) layout.Run {
	geometry := &c.Geometry
	first, end := PackedWindow(g, c, int(link.Node), wave)
	var skip int64
	if wave > 0 {
		skip = int64(geometry.ParcelAt)
	}
	return layout.Run{
		From:  geometry.OutAt + layout.Other(link.Node, g.Node)*geometry.BoxBytes + skip,
		To:    int64(link.MyLane)*geometry.BoxBytes + skip,
		Bytes: int64(geometry.EntriesAt) + int64(end-first)*int64(geometry.Far.Stride) - skip,
	}
}

// returnRuns cover a wave's rows in a lane's ring, which may wrap once.
func returnRuns(g *layout.Group, c *layout.Call, link layout.Link, wave int32) [2]layout.Run {
	geometry := &c.Geometry
	relayed, first, end := RelayedWindow(c, int(link.Lane), wave)
	if first == end {
		return [2]layout.Run{}
	}
	start, rows, ring := int64(first), int64(end-first), int64(c.Terms().WaveTokens)
	if c.Terms().Has(layout.Forward) {
		last := relayed.At(end - 1)
		start, ring = int64(relayed.At(first).ReturnAt), int64(geometry.BlockRows)
		rows = int64(last.ReturnAt+last.Returns) - start
	}
	start %= ring
	from := geometry.OutAt + int64(link.Lane)*geometry.BoxBytes
	to := layout.Other(g.Node, link.Node) * geometry.BoxBytes
	stride, before := int64(geometry.ReturnStride), min(rows, ring-start)
	return [2]layout.Run{
		{From: from + start*stride, To: to + start*stride, Bytes: before * stride},
		{From: from, To: to, Bytes: (rows - before) * stride},
	}
}

// window returns the range of a wave among n entries that lie stride words
// apart and begin with ascending token numbers, counted from origin.
func window(c *layout.Call, wave int32, entries mem.Ptr[int32], n, stride, origin int) (first, end int) {
	if c.Waves == 1 && c.Terms().Kind != layout.KindCount {
		return 0, n
	}
	before := func(wave int32) int {
		token := origin + int(wave)*int(c.Terms().WaveTokens)
		return sort.Search(n, func(i int) bool { return int(*entries.At(i * stride)) >= token })
	}
	return before(wave), before(wave + 1)
}

// PackedWindow returns a wave's range among this rank's tokens for another node.
func PackedWindow(g *layout.Group, c *layout.Call, node int, wave int32) (first, end int) {
	n := *c.Plan.Counts.At(c.Terms().NodeBucket(g, node))
	return window(c, wave, c.Plan.Packed.Add(node*int(c.Plan.Tokens)), int(n), 1, 0)
}

// RelayedWindow returns the tokens of a lane, and a wave's range among them.
func RelayedWindow(c *layout.Call, lane int, wave int32) (relayed mem.Ptr[layout.Relayed], first, end int) {
	base := int(*c.Plan.LaneBases.At(lane))
	relayed = c.Plan.Relayed.Add(base)
	words := int(mem.SizeOf[layout.Relayed]() / 4)
	first, end = window(c, wave, mem.Ptr[int32](relayed), int(*c.Plan.LaneBases.At(lane + 1))-base, words, 0)
	return relayed, first, end
}

// ArrivalWindow returns the range of the arrivals from a source in a wave.
func ArrivalWindow(c *layout.Call, source int, wave int32) (first, end int) {
	p := &c.Plan
	base, words := int(*p.Bases.At(source)), int(p.ArrivalWords)
	first, end = window(c, wave, p.Arrivals.Add(base*words), int(*p.Bases.At(source + 1))-base, words, source*int(p.Pitch))
	return base + first, base + end
}

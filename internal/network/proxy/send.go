package proxy

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

const (
	// Below leastPieceBytes, another write costs more than a second rail or path saves.
	leastPieceBytes = 64 << 10
	// usualPieceBytes is large enough to reach the rate of any transport.
	usualPieceBytes = 1 << 20
	// piecesPerRail lets rails of unequal speed get unequal shares of a message.
	piecesPerRail = 4
	// streamedPieces let a device use the first rows of a message while the others are on their way.
	streamedPieces = 8
	// windowBytes of unfinished writes keep a rail busy. Holding the rest back
	// lets a rail that turns out faster take more.
	windowBytes = 4 << 20
	// page is the unit in which pieces are cut and the load of a rail is compared.
	page = 4096
)

// outbox is the sending half of a link.
type outbox struct {
	// sending is the first round with a piece that is yet to be written, and
	// number is that piece.
	sending layout.Round
	number  int
	// runs holds what is left of the message's lead and rows, and pieceBytes says how they are cut.
	runs       [3]layout.Run
	pieceBytes int64
	// chunks counts those that a relay is known to have released.
	chunks int
	// streams is set if the receiver may use the first rows before the others have come.
	streams bool

	rails []rail
	// wanted is the number of pieces that lets a message use all paths of all rails.
	wanted int64
	// first is the rail that wins a tie.
	first int
	// writes counts those that are unfinished.
	writes int
}

type rail struct {
	name  string
	speed float64
	// window is the unfinished bytes at which the rail has enough to do.
	window int64
	// writes and bytes count the unfinished writes. The rail has had some at all times from
	// busySince on.
	writes    int
	bytes     int64
	busySince time.Duration
	busyLog   busyLog
	meter
	health
}

func newOutbox(first layout.Round, rails []transport.Rail, index int) outbox {
	o := outbox{sending: first, first: index % len(rails), rails: make([]rail, len(rails))}
	for i, r := range rails {
		o.rails[i].name, o.rails[i].speed = r.Name, r.Speed
		paths := int64(max(r.Paths, 1))
		o.rails[i].window = max(windowBytes, 2*paths*usualPieceBytes)
		if len(rails) > 1 {
			paths = max(paths, piecesPerRail)
		}
		o.wanted += paths
	}
	return o
}

// serve writes a link's next piece of rows, after the header if that is due. It
// reports whether the transport took anything.
func (m *Machine) serve(l *link) bool {
	if l.unsettled != 0 {
		return false
	}
	if l.toResend > 0 {
		return m.resend(l)
	}
	began := l.number == 0
	if began && !m.sendHeader(l) {
		return false
	}
	return l.number > 0 && m.sendRows(l) || began
}

func (m *Machine) sendHeader(l *link) bool {
	slot := l.sending.Slot()
	descriptor := m.group.SendDescriptors.Add(l.index*layout.Slots + slot)
	if err := m.load(l, descriptor.At(0)); err != nil {
		m.fail(l, err)
		return false
	}
	bytes := mem.SizeOf[layout.FixedHeader]()
	if descriptor.At(0).Header.Fixed.Fault.Code == layout.FaultReason {
		bytes = mem.SizeOf[layout.Header]()
	}
	// A header begins its send descriptor, and ends its mailbox.
	to := mem.Addr(m.group.LinkMailbox.Add(l.remoteIndex*layout.Slots + slot + 1)).Add(-mem.SizeOf[layout.Header]())
	return m.write(l, layout.Run{From: int64(mem.Addr(descriptor) - m.control), To: int64(to - m.control), Bytes: bytes}, l.left() == 0)
}

// load checks a send descriptor's runs, decides how to cut them, and says that in the header.
func (m *Machine) load(l *link, d *layout.SendDescriptor) error {
	l.runs, l.chunks = [...]layout.Run{d.Lead, d.Runs[0], d.Runs[1]}, 0
	size := m.group.WireBytes
	start := int64(l.sending.Slot()) * size
	for _, run := range l.runs {
		if run.Bytes == 0 {
			continue
		}
		if run.Bytes < 0 || run.Bytes > size || l.left() > size || min(run.From, run.To) < start || max(run.From, run.To) > start+size-run.Bytes {
			return fmt.Errorf("round %d would send %d bytes from offset %d to offset %d of rank %d, outside its slot of %d bytes at offset %d",
				l.sending, run.Bytes, run.From, run.To, l.rank, size, start)
		}
	}
	m.latestBytes, l.pieceBytes = l.left(), usualPieceBytes
	if l.wanted > 1 {
		l.pieceBytes = min(max(l.left()/l.wanted, leastPieceBytes), usualPieceBytes)
	}
	combine := d.Header.Fixed.Signature.Kind == layout.KindCombine
	if l.streams = m.group.Streams != 0 && !combine; l.streams {
		l.pieceBytes = min(max(l.left()/streamedPieces, leastPieceBytes/2), l.pieceBytes, usualPieceBytes/2)
	}
	numbers := int64(m.codec.pieces() - extraPieces)
	l.pieceBytes = mem.Align(max(l.pieceBytes, (l.left()+numbers-1)/numbers), page)
	// A relay needs all its weights, which are therefore one piece.
	l.pieceBytes = max(l.pieceBytes, d.Lead.Bytes)
	if d.Header.Fixed.Lead, d.Header.Fixed.PieceBytes = 0, uint32(l.pieceBytes); d.Lead.Bytes > 0 || !combine && l.left() > 0 {
		d.Header.Fixed.Lead = 1
	}
	return nil
}

func (o *outbox) left() int64 { return o.runs[0].Bytes + o.runs[1].Bytes + o.runs[2].Bytes }

func (m *Machine) sendRows(l *link) bool {
	run := &l.runs[slices.IndexFunc(l.runs[:], func(run layout.Run) bool { return run.Bytes > 0 })]
	part := *run
	// A short remainder goes with the piece before it.
	if part.Bytes > min(l.pieceBytes+leastPieceBytes/2, transport.MaxWriteBytes) {
		part.Bytes = l.pieceBytes
	}
	if l.streams && l.number == 1 {
		part.Bytes = min(part.Bytes, layout.FirstPieceBytes)
	}
	if part.Bytes = min(part.Bytes, m.sendable(l)); part.Bytes == 0 || !m.write(l, part, part.Bytes == l.left()) {
		return false
	}
	*run = layout.Run{From: run.From + part.Bytes, To: run.To + part.Bytes, Bytes: run.Bytes - part.Bytes}
	return true
}

// write sends the link's next piece, and reports whether the transport took it.
func (m *Machine) write(l *link, part layout.Run, last bool) bool {
	p := piece{l.sending, l.number, last}
	rail := m.post(l, p, part)
	if rail < 0 {
		return false
	}
	if p.number == 0 {
		l.messageTimes.note(outgoing, p.round, m.now)
	}
	if len(l.rails) > 1 {
		l.logPiece(p, part, rail)
	}
	if p.number > 0 || last {
		l.first = (rail + 1) % len(l.rails)
	}
	if l.number++; last {
		l.sending, l.number = l.sending+1, 0
	}
	return true
}

// post offers a piece to the link's rails, the best first. It returns the one that
// took it, or -1.
func (m *Machine) post(l *link, p piece, part layout.Run) int {
	region := WireRegion
	if p.number == 0 {
		region = ControlRegion
	}
	w := transport.Write{
		Peer: l.rank, Bytes: part.Bytes, Tag: m.codec.encode(p),
		Src: transport.Place{Region: region, Offset: part.From}, Dst: transport.Place{Region: region, Offset: part.To},
	}
	for full := l.broken; ; full |= 1 << w.Rail {
		if w.Rail = l.choose(w.Bytes, full); w.Rail < 0 {
			return -1
		}
		if err := m.network.Write(w); err == nil {
			break
		} else if !errors.Is(err, transport.ErrFull) {
			m.failRail(l, w.Rail, err)
			return -1
		}
	}
	r := &l.rails[w.Rail]
	if r.writes == 0 {
		r.busySince = m.now
	}
	r.busyLog.round = p.round
	r.carried.Add(w.Bytes)
	r.bytes += w.Bytes
	r.writes++
	l.writes++
	return w.Rail
}

// choose returns the rail that would finish a write first, apart from those
// in full. It returns -1 if that rail has enough to do.
func (o *outbox) choose(bytes int64, full railSet) int {
	best, soonest := -1, 0.0
	for i := range o.rails {
		index := (o.first + i) % len(o.rails)
		r := &o.rails[index]
		// Counting in whole pages keeps a header and its rows on one rail.
		if end := float64(r.bytes&^(page-1)+bytes) / r.speed; !full.has(index) && (best < 0 || end < soonest) {
			best, soonest = index, end
		}
	}
	if best >= 0 && o.rails[best].bytes >= o.rails[best].window {
		return -1
	}
	return best
}

func (o *outbox) sent(rail int, bytes int64, now time.Duration) {
	r := &o.rails[rail]
	r.bytes -= bytes
	o.writes--
	if r.writes--; r.writes == 0 {
		r.busy.Add(int64(now - r.busySince))
		r.endInterval(now)
	}
}

package simulation

import (
	"hash/maphash"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// A slot is being read from the end of a wait until the step that uses what it has
// waited for, and from the start of a write until that lands. It must not change
// meanwhile, even if the results would happen to be right.

var hashSeed = maphash.MakeSeed()

func fingerprint(data []byte) uint64 { return maphash.Bytes(hashSeed, data) }

// reads is the memory that a step is about to read.
type reads struct {
	spans [][]byte
	sum   uint64
}

func (s *reads) fingerprint() (sum uint64) {
	for _, span := range s.spans {
		sum += fingerprint(span)
	}
	return sum
}

// beginReads notes what a wait that has passed has made readable.
func (r *rank) beginReads(t task) {
	g, c, n, geometry := &r.tables, &t.Call, t.rounds[t.Wave&1], &t.Geometry
	s := &t.reads[t.Wave&1]
	s.spans = s.spans[:0]
	for rank := range r.peers {
		switch p := &r.peers[rank]; {
		case r.g.Lost(rank) || r.g.shrunk:
		case t.kind == layout.KindDispatch:
			staging, entry := g.PacketOf(c, p, n)
			packet := staging.Add(int64(geometry.PacketAt))
			_, end := mem.At[layout.Packet](packet).Range(layout.PartEarly)
			if t.Scope == layout.ScopeSettled {
				_, end = mem.At[layout.Packet](packet).Range(layout.PartRest)
			}
			entries := min(uint32(end), uint32(c.Signature().WaveTokens))
			s.spans = append(s.spans, bytesAt(packet, int64(geometry.EntryAt(staging, entry, int(entries))-packet)))
		case t.kind == layout.KindCount || int(p.Via) != r.number:
		case (t.Scope == layout.ScopeNode || t.Scope == layout.ScopeRelay) && p.Channel >= 0:
			s.spans = append(s.spans, bytesAt(g.BlockOf(c, p, n), geometry.BlockBytes()))
		case t.Scope == layout.ScopeAll && p.Channel < 0:
			s.spans = append(s.spans, bytesAt(g.Slot(p, n), geometry.BlockBytes()), bytesAt(g.Wire(p, n), geometry.OutAt))
		}
	}
	s.sum = s.fingerprint()
}

// checkReads comes before a step, which may be the one that does the reading.
func (r *rank) checkReads(t task) {
	if t.Scope == layout.ScopeRelay {
		r.g.seen["relays that weigh"]++
	}
	if t.Part != layout.PartWhole {
		r.g.seen[[]string{layout.KindDispatch: "dispatches in two parts", layout.KindCombine: "combines in two parts"}[t.kind]]++
	}
	// An early sum follows no wait, so only its results can show what it has read.
	if t.Op == layout.OpSum && t.Part == layout.PartEarly {
		return
	}
	// A relay that the proxy has run is not run again, and the node may have gone on.
	if n := t.rounds[t.Wave&1]; t.Op == layout.OpRelay && r.controlBlock.Relayed[n.Slot()] == n.Tag() {
		return
	}
	if s := &t.reads[t.Wave&1]; (t.Op == layout.OpDeliver || t.Op == layout.OpRelay || t.Op == layout.OpSum) && !r.g.shrunk && s.sum != s.fingerprint() {
		violate("a slot was written while rank %d read it, in round %d", r.number, t.rounds[t.Wave&1])
	}
}

// checkLanding comes before a piece lands.
func (f *flight) checkLanding() {
	// A rank that was masked after its claim still fills its own block, which nobody sums.
	read := !f.g.shrunk || !f.to.masked.Has(f.from.number) && !f.g.exposed()
	if !f.g.buffered && read && fingerprint(f.data) != f.sum {
		violate("a slot was written while the network read it, in round %d of rank %d", f.round, f.from.number)
	}
	if f.g.shrunk {
		f.checkLateLanding()
		return
	}
	tag := f.to.linkMailbox(f.from.number).At(f.round.Slot()).Tag
	if tag != 0 && int32(tag-f.round.Tag()) >= 0 {
		violate("a write of round %d from rank %d landed on rank %d after that message was announced", f.round, f.from.number, f.to.number)
	}
}

// checkNoWriteReads requires that no write which can land on these ranks may yet read its
// source, since the device is about to reuse its slots without them.
func (r *rank) checkNoWriteReads(excluded *layout.RankSet) {
	for _, link := range r.links {
		for rail, near := range r.ends[int(link.Rank)] {
			if excluded.Has(int(link.Rank)) && len(near.reading) > 0 && !r.g.ranks[link.Rank].ends[r.number][rail].shut {
				violate("rank %d goes on without rank %d, while a write to it still reads a slot", r.number, link.Rank)
			}
		}
	}
}

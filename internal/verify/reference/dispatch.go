package reference

import (
	"bytes"
	"fmt"
	"slices"
)

// Row is one row that a dispatch delivers.
type Row struct {
	// At is its number in the output.
	At            int
	Source, Token int
	// Choice is its column in the ids, or -1 in the layout by rank.
	Choice int
}

// Placement is what a dispatch gives one rank.
type Placement struct {
	// Rows are ordered by source, token and choice. They leave out the padding.
	Rows []Row
	// Dropped has the rows for which the output has no room.
	Dropped []Row
	// Size is the number of rows in the output, padding included, and Arrivals
	// is the number of tokens.
	Size, Arrivals int
	// Counts has the choices of each local expert.
	Counts []int32
	// ExpertEnds has the row after each local expert's last. By rank it has the
	// running sum of the aligned counts.
	ExpertEnds []int32
	// SourceEnds has the arrivals up to and including each source.
	SourceEnds []int32
	// Spans has, by local expert and then by source, the first row within the
	// expert in the high half and the number of rows in the low half.
	Spans []int64

	layer *Layer
	rank  int
}

// Place works out what a dispatch gives a rank.
func (l *Layer) Place(rank int) *Placement {
	first := l.FirstExpert(rank)
	local := l.FirstExpert(rank+1) - first
	p := &Placement{
		layer: l, rank: rank,
		Counts: make([]int32, local), ExpertEnds: make([]int32, local),
		SourceEnds: make([]int32, l.Ranks), Spans: make([]int64, local*l.Ranks),
	}
	for source := range l.Ranks {
		for expert, count := range p.Counts {
			p.Spans[expert*l.Ranks+source] = int64(count) << 32
		}
		p.receive(source, first)
		for expert, count := range p.Counts {
			span := &p.Spans[expert*l.Ranks+source]
			*span += int64(count) - *span>>32
		}
		p.SourceEnds[source] = int32(p.Arrivals)
	}

	starts, align := make([]int, local), max(l.Align, 1)
	for expert, count := range p.Counts {
		starts[expert] = p.Size
		if l.ExpertStride > 0 {
			p.Size += l.ExpertStride
		} else {
			p.Size += (int(count) + align - 1) / align * align
		}
		p.ExpertEnds[expert] = int32(p.Size)
		if l.ByExpert {
			p.ExpertEnds[expert] = int32(starts[expert]) + count
		}
	}
	if !l.ByExpert {
		p.Size = p.Arrivals
		return p
	}
	for i, row := range p.Rows {
		p.Rows[i].At += starts[p.LocalID(row, row.Choice)]
	}
	if l.Truncates {
		p.truncate(l.Room)
	}
	return p
}

func (p *Placement) truncate(room int) {
	var kept []Row
	for _, row := range p.Rows {
		if row.At < room {
			kept = append(kept, row)
		} else {
			p.Dropped = append(p.Dropped, row)
			p.Counts[p.LocalID(row, row.Choice)]--
		}
	}
	p.Rows, p.Size = kept, min(p.Size, room)
	for expert, end := range p.ExpertEnds {
		p.ExpertEnds[expert] = min(end, int32(room))
	}
}

// receive adds a source's rows. By expert, it numbers them within their expert.
func (p *Placement) receive(source, firstExpert int) {
	l := p.layer
	if slices.Contains(l.Lost, source) {
		return
	}
	for token := range l.Tokens(source) {
		arrives := l.RoutingMaps != nil && l.target(source, token, p.rank) >= 0
		for choice := 0; l.RoutingMaps == nil && choice < l.TopK; choice++ {
			expert := l.IDs[source][token*l.TopK+choice] - int64(firstExpert)
			if expert < 0 || expert >= int64(len(p.Counts)) {
				continue
			}
			if l.ByExpert {
				p.Rows = append(p.Rows, Row{int(p.Counts[expert]), source, token, choice})
			}
			p.Counts[expert]++
			arrives = true
		}
		if !arrives {
			continue
		}
		if !l.ByExpert {
			p.Rows = append(p.Rows, Row{p.Arrivals, source, token, -1})
		}
		p.Arrivals++
	}
	if l.RoutingMaps != nil && l.GivenCounts != nil {
		for expert := range p.Counts {
			p.Counts[expert] += l.GivenCounts[source][firstExpert+expert]
		}
	}
}

// LocalID returns the local expert of one of a row's choices, or -1 if the choice
// leads to another rank or to none.
func (p *Placement) LocalID(row Row, choice int) int64 {
	l := p.layer
	id := l.IDs[row.Source][row.Token*l.TopK+choice]
	if l.RankOf(id) != p.rank {
		return -1
	}
	return id - int64(l.FirstExpert(p.rank))
}

// Weights appends what a dispatch delivers with a row, given the TopK weights of
// its token. By expert that is its choice's weight. By rank it is all of them,
// with 0 for the choices that are not local, unless keep is set.
func (p *Placement) Weights(dst []float32, row Row, weights []float32, keep bool) []float32 {
	if p.layer.ByExpert {
		return append(dst, weights[row.Choice])
	}
	for choice, weight := range weights[:p.layer.TopK] {
		if !keep && p.LocalID(row, choice) < 0 {
			weight = 0
		}
		dst = append(dst, weight)
	}
	return dst
}

// CheckRows compares an output that has the given bytes per row with what was
// sent, and describes the first difference. It calls sent once per token.
func (p *Placement) CheckRows(got []byte, rowBytes int, sent func(source, token int) []byte) error {
	var want []byte
	for i, row := range p.Rows {
		if i == 0 || row.Source != p.Rows[i-1].Source || row.Token != p.Rows[i-1].Token {
			want = sent(row.Source, row.Token)[:rowBytes]
		}
		if (row.At+1)*rowBytes > len(got) {
			return fmt.Errorf("rank %d has %d rows, but should have %d", p.rank, len(got)/rowBytes, p.Size)
		}
		if have := got[row.At*rowBytes:][:rowBytes]; !bytes.Equal(have, want) {
			at := firstDifference(have, want)
			return fmt.Errorf("rank %d, row %d (token %d of rank %d), byte %d: wanted %#02x, got %#02x",
				p.rank, row.At, row.Token, row.Source, at, want[at], have[at])
		}
	}
	return nil
}

// firstDifference returns the first index at which a and b differ, or -1.
func firstDifference[T comparable](a, b []T) int {
	for i := range a {
		if a[i] != b[i] {
			return i
		}
	}
	return -1
}

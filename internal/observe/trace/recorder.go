package trace

import (
	"cmp"
	"slices"

	"github.com/shunter-ep/shunter/internal/protocol/diagnosis"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// StepNames has the name of each step, indexed by its phase in the flight recorder.
var StepNames = [layout.Phases]string{
	layout.OpNone: Signal, layout.OpRoute: Route, layout.OpPack: Pack, layout.OpDeliver: Deliver,
	layout.OpReturn: Return, layout.OpRelay: Relay, layout.OpSum: Sum,
	layout.OpWait: Wait, int(layout.OpWait) + int(layout.ScopeNode): WaitNode, int(layout.OpWait) + int(layout.ScopeSettled): Settle,
	int(layout.OpWait) + int(layout.ScopeHeaders): WaitHeaders,
}

// keptRounds leaves out the oldest rounds of a ring, which steps may have been
// overwriting while it was copied.
const keptRounds = layout.RecordedRounds - 24

// Take fills the trace, whose header must be set, from a copy of a flight recorder.
func (t *Trace) Take(r *layout.Recorder) {
	t.Received = make([]int64, len(t.Hosts))
	for rank := range t.Received {
		t.Received[rank] = int64(r.Totals.Received[rank])
	}
	latest := slices.MaxFunc(r.Stamps[:], func(a, b layout.Stamp) int { return cmp.Compare(a.EndNs, b.EndNs) })
	// Later rounds than that of the latest step may have been sent.
	newest := latest.Round + layout.Slots
	for n := newest - keptRounds; n != newest; n++ {
		if round, ok := t.round(r, n); ok {
			t.Rounds = append(t.Rounds, round)
		}
	}
	if len(t.Rounds) == 0 {
		return
	}
	origin := t.Rounds[0].Steps[0].BeginNs
	t.takeEarlier(r, origin)
	for _, round := range t.Rounds {
		for i := range round.Steps {
			round.Steps[i].BeginNs -= origin
		}
	}
}

func (t *Trace) round(r *layout.Recorder, n layout.Round) (round Round, ok bool) {
	// A round is sent after the one before it. A stamp with an earlier time was either half
	// written, or belongs to an older round with the same number.
	earliest := int64(1)
	if len(t.Rounds) > 0 {
		earliest = t.Rounds[len(t.Rounds)-1].Steps[0].BeginNs
	}
	for phase, name := range StepNames {
		stamp := r.Stamp(n, phase)
		if stamp.Round != n || stamp.BeginNs < earliest || stamp.EndNs < stamp.BeginNs {
			continue
		}
		step := Step{Name: name, BeginNs: stamp.BeginNs, Ns: stamp.EndNs - stamp.BeginNs}
		if t.has(int(stamp.Awaited)) {
			step.Last = new(int(stamp.Awaited))
		}
		round.Number, round.Kind, round.Wave = uint32(n), diagnosis.KindName(stamp.Kind), int(stamp.Wave)
		round.Steps = append(round.Steps, step)
		if name == Deliver {
			round.Load = t.load(r, stamp)
		}
	}
	slices.SortStableFunc(round.Steps, func(a, b Step) int { return cmp.Or(cmp.Compare(a.BeginNs, b.BeginNs), cmp.Compare(a.Ns, b.Ns)) })
	return round, len(round.Steps) > 0
}

// load returns what a dispatch counted, given the stamp of its delivery, or nil.
func (t *Trace) load(r *layout.Recorder, delivery *layout.Stamp) *Load {
	if delivery.Wave != 0 {
		return nil
	}
	experts := int(delivery.Experts)
	first, end := layout.FirstOf(t.Rank, len(t.Hosts), experts), layout.FirstOf(t.Rank+1, len(t.Hosts), experts)
	label := r.Labels[delivery.Round%layout.RecordedRounds]
	l := &Load{Experts: experts, First: first, Rows: slices.Clone(r.Load(delivery.Round)[:min(end-first, layout.RecordedExperts)]), Placer: int(label.Placer)}
	if label.Layer > 0 {
		l.Layer = new(int(label.Layer) - 1)
	}
	return l
}

// AddSeats records which experts a placer has put on this rank. It does so in the loads that
// name a layer, among that many latest deliveries, which are those since the placer got its
// table.
func (t *Trace) AddSeats(placer int, experts []int, deliveries uint64) {
	holds := append([]int{}, experts...)
	for _, round := range slices.Backward(t.Rounds) {
		if deliveries == 0 {
			return
		}
		if slices.ContainsFunc(round.Steps, func(s Step) bool { return s.Name == Deliver }) {
			deliveries--
		}
		if l := round.Load; l != nil && l.Placer == placer && l.Layer != nil {
			l.Holds = &holds
		}
	}
}

// enoughLoads is the number of loads that a trace should have, if the ring still holds that
// many.
const enoughLoads = 16

// takeEarlier finds the loads of dispatches that ended before a time. A ring keeps
// them while only other kinds of round follow, as in a benchmark of the combine.
func (t *Trace) takeEarlier(r *layout.Recorder, beforeNs int64) {
	var deliveries []*layout.Stamp
	for n := range layout.Round(layout.RecordedRounds) {
		if stamp := r.Stamp(n, int(layout.OpDeliver)); stamp.EndNs > 0 && stamp.EndNs <= beforeNs && stamp.Wave == 0 {
			deliveries = append(deliveries, stamp)
		}
	}
	slices.SortFunc(deliveries, func(a, b *layout.Stamp) int { return cmp.Compare(b.EndNs, a.EndNs) })
	for _, stamp := range deliveries[:min(len(deliveries), max(enoughLoads-len(t.Loads()), 0))] {
		t.Earlier = append(t.Earlier, *t.load(r, stamp))
	}
}

// Loads returns the loads of all rounds, and the earlier ones.
func (t *Trace) Loads() []Load {
	loads := slices.Clone(t.Earlier)
	for _, round := range t.Rounds {
		if round.Load != nil {
			loads = append(loads, *round.Load)
		}
	}
	return loads
}

// Round returns the round with that number, or nil.
func (t *Trace) Round(number uint32) *Round {
	i, found := slices.BinarySearchFunc(t.Rounds, number, func(r Round, n uint32) int { return int(int32(r.Number - n)) })
	if !found {
		return nil
	}
	return &t.Rounds[i]
}

// AddSent adds to what a rail carried in the round.
func (r *Round) AddSent(sent Sent) {
	if j := slices.IndexFunc(r.Sent, func(s Sent) bool { return s.Peer == sent.Peer && s.Rail == sent.Rail }); j >= 0 {
		r.Sent[j].Bytes += sent.Bytes
		r.Sent[j].Ns += sent.Ns
		return
	}
	r.Sent = append(r.Sent, sent)
}

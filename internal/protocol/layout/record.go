package layout

// The sizes of the flight recorder.
const (
	// RecordedRounds divides 2^32, so that the ring goes on evenly when rounds wrap.
	RecordedRounds = 1024
	// RecordedExperts is how many of a rank's experts have their load noted.
	RecordedExperts = 256
	// Phases counts the steps that a round can have: each operation, and a wait of
	// each scope. ScopeRelay counts as ScopeNode.
	Phases = 11
	// MaxLayers bounds the layers that a caller can name, which count from 0.
	MaxLayers = 1024
	// LayerShift puts a dispatch's Label.Layer above the other Options.
	LayerShift = 16
)

// Stamp is what a step leaves in the flight recorder when it ends. Nothing is
// ever cleared: a stamp whose Round is not the expected one is from an earlier lap.
type Stamp struct {
	// The times are on the device's own clock, and above 0.
	BeginNs, EndNs int64
	Wave           int32
	Kind           Kind
	// Experts is as in the call's signature.
	Experts uint16
	// Awaited is the rank that a wait saw missing last, or -1.
	Awaited int16
	Round   Round
}

// Label says whose rows a dispatch has counted.
type Label struct {
	// Layer is the one that the caller has named plus one, or 0. Placer is as in the signature.
	Layer, Placer uint16
}

// Totals are the flight recorder's sums over the life of a group.
type Totals struct {
	// Steps and StepNs are by phase.
	Steps, StepNs [Phases]uint64
	// EarlyDelivers and EarlySums count the waves of which a part was moved early.
	EarlyDelivers, EarlySums uint64
	// AwaitedNs has the time of each wait under the rank that it saw missing last.
	AwaitedNs [MaxRanks]uint64
	// Received has, by source, the bytes of the tokens that dispatches have brought.
	Received [MaxRanks]uint64
	// ExpertRows is by local expert.
	ExpertRows [RecordedExperts]uint64
}

// Recorder is a rank's flight recorder. It lies on the device, whose steps write
// it, so it covers the replay of a graph. No result depends on it.
type Recorder struct {
	Totals Totals
	// Stamps is by round, then phase.
	Stamps [RecordedRounds * Phases]Stamp
	// Loads has, by round and then local expert, the rows that a dispatch's first
	// wave has counted.
	Loads [RecordedRounds * RecordedExperts]int32
	// Labels has those of the Loads, by round.
	Labels [RecordedRounds]Label
	// ArmedNs is when the latest wait behind a gate began.
	ArmedNs int64
}

// Phase returns the index of a step's stamp among those of its round.
func (s Step) Phase() int {
	if s.Scope == ScopeRelay {
		s.Scope = ScopeNode
	}
	return int(s.Op) + int(s.Scope)
}

// Stamped reports whether a step leaves a stamp. A wave in two parts leaves the same
// stamps as a whole one, and the time of its other steps counts towards the next stamp.
func (s Step) Stamped() bool {
	if s.Part == PartEarly {
		return s.Op != OpDeliver && s.Op != OpSum
	}
	return s.Part == PartWhole || s.Op != OpPack && s.Scope != ScopeSettled
}

// Stamp returns the place of a step's stamp.
func (r *Recorder) Stamp(n Round, phase int) *Stamp {
	return &r.Stamps[int(n%RecordedRounds)*Phases+phase]
}

// Load returns the place of a round's loads.
func (r *Recorder) Load(n Round) []int32 {
	return r.Loads[int(n%RecordedRounds)*RecordedExperts:][:RecordedExperts]
}

// TokenBytes returns the size of a token's row and scales as they travel.
func (t *Signature) TokenBytes() int64 { return int64(t.RowBytes) + 4*int64(t.ScaleWords) }

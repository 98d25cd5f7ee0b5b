// Package trace is the file in which a rank leaves its flight recorder. It has a
// JSON object on each line, the most useful first, so that any leading part of a
// file can be read. docs/tracing.md describes the fields.
package trace

import "time"

// Format and Version open every file. A reader ignores fields and lines that it
// does not know, so the version changes only if a meaning does.
const (
	Format  = "shunter-trace"
	Version = 1
)

// The steps of a round, in their order.
const (
	Route       = "route"
	Signal      = "signal"
	Pack        = "pack"
	Return      = "return"
	WaitNode    = "wait-node"
	WaitHeaders = "wait-headers"
	Relay       = "relay"
	Wait        = "wait"
	Deliver     = "deliver"
	Sum         = "sum"
	Settle      = "wait-shared"
)

// Trace is what one rank has recorded.
type Trace struct {
	Header
	// Received has, by source rank, the bytes of all the tokens that dispatches have brought.
	Received []int64
	Rails    []Rail
	// Rounds has the oldest first.
	Rounds []Round
	// Earlier has the loads of some dispatches before those rounds, if they have few.
	Earlier []Load
	// CutShort is set if the file ended early or had a damaged line.
	CutShort bool
}

// Header is the first line of a file.
type Header struct {
	Format  string `json:"format"`
	Version int    `json:"version"`
	Shunter string `json:"shunter"`
	// Group is the same on all ranks of a group, and differs between groups.
	Group string `json:"group"`
	Rank  int    `json:"rank"`
	// Hosts and Nodes are by rank.
	Hosts     []string  `json:"hosts"`
	Nodes     []int     `json:"nodes"`
	Device    string    `json:"device"`
	Transport string    `json:"transport,omitempty"`
	Written   time.Time `json:"written"`
	// Sharing is the number of ranks on this rank's GPU, or per core of its host.
	Sharing float64 `json:"sharing"`
	// Failure is what broke the group, if anything has.
	Failure *Failure `json:"failure,omitempty"`
	// Dead are the ranks that are known to have died, even if no call has failed for it.
	Dead []int `json:"dead,omitempty"`
	// Lost are the ranks that the group has recovered without, for whatever cause.
	Lost []int `json:"lost,omitempty"`
	// Unread says why the device's part is missing, if it is.
	Unread string `json:"unread,omitempty"`
}

// Failure is a rank's error.
type Failure struct {
	Cause   string `json:"cause"`
	Ranks   []int  `json:"ranks"`
	Message string `json:"message"`
}

// Rail is one of the rank's ways to a peer on another node.
type Rail struct {
	Peer int    `json:"peer"`
	Rail int    `json:"rail"`
	Name string `json:"name"`
	// Bytes counts all that the rank has sent over it, and Failed is set if the rank
	// has seen it fail.
	Bytes  int64 `json:"bytes"`
	Failed bool  `json:"failed,omitempty"`
}

// Round is one round as a rank saw it. Steps that had not ended are left out.
type Round struct {
	Number uint32 `json:"number"`
	// Kind is plan, dispatch or combine.
	Kind  string `json:"kind"`
	Wave  int    `json:"wave,omitempty"`
	Steps []Step `json:"steps"`
	// Load is set in the first wave of a dispatch.
	Load *Load `json:"load,omitempty"`
	// Sent and Lags are kept for the latest rounds only.
	Sent []Sent `json:"sent,omitempty"`
	Lags []Lag  `json:"lags,omitempty"`
}

// Step is one step of a round. Only differences between the times of one trace
// have a meaning.
type Step struct {
	Name    string `json:"name"`
	BeginNs int64  `json:"begin_ns"`
	Ns      int64  `json:"ns"`
	// Last is the rank that arrived last at a wait. It is nil if none was missing.
	Last *int `json:"last,omitempty"`
}

// EndNs returns when the step ended.
func (s Step) EndNs() int64 { return s.BeginNs + s.Ns }

// Waits reports whether the step depends on other ranks.
func (s Step) Waits() bool {
	return s.Name == Wait || s.Name == WaitNode || s.Name == WaitHeaders || s.Name == Settle
}

// Sends reports whether the step ends by posting the round's header.
func (s Step) Sends() bool { return s.Name == Pack || s.Name == Return || s.Name == Signal }

// Load counts the (token, choice) pairs of the rank's experts, from First on.
type Load struct {
	Experts int     `json:"experts"`
	First   int     `json:"first"`
	Rows    []int32 `json:"rows"`
	// Layer is nil unless the caller has named it.
	Layer *int `json:"layer,omitempty"`
	// Placer is not 0 if the rows are those of a placement table's seats. Holds then has
	// the expert in each seat that is not empty, unless the table is no longer known.
	Placer int    `json:"placer,omitempty"`
	Holds  *[]int `json:"holds,omitempty"`
}

// Lag is the time from when the rank began to send to a peer until it had received all of that
// peer's message. It is negative if the peer's message came first.
type Lag struct {
	Peer int   `json:"peer"`
	Ns   int64 `json:"ns"`
}

// Sent is what one rail carried in a round.
type Sent struct {
	Peer  int   `json:"peer"`
	Rail  int   `json:"rail"`
	Bytes int64 `json:"bytes"`
	// Ns is how long the rail had unfinished writes. If it was never idle between two rounds,
	// the later round gets the bytes and the time of both.
	Ns int64 `json:"ns"`
}

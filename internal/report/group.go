// Package report reads the traces of a group's ranks, finds what held the group
// up, and shows it on a page.
//
// Every finding rests on differences between the times of one rank, so the ranks'
// clocks need not agree. They are lined up only to draw the timeline.
package report

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/shunter-ep/shunter/internal/trace"
)

// group is what the ranks of one group have recorded.
type group struct {
	trace.Header
	// ranks is by rank, and nil for one without a file.
	ranks []*rank
	// notes say what was amiss with the files.
	notes []string
}

// open reads the traces of one group in a directory: the named, or else the latest.
func open(dir, id string) (*group, error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	var notes []string
	groups, latest := map[string][]*trace.Trace{}, (*trace.Trace)(nil)
	for _, entry := range entries {
		if !strings.HasSuffix(entry.Name(), trace.Extension) {
			continue
		}
		t, err := readFile(filepath.Join(dir, entry.Name()))
		if err != nil {
			notes = append(notes, fmt.Sprintf("%s is left out: %v.", entry.Name(), err))
			continue
		}
		groups[t.Group] = append(groups[t.Group], t)
		if (id == "" || id == t.Group) && (latest == nil || t.Written.After(latest.Written)) {
			latest = t
		}
	}
	ids := slices.Sorted(maps.Keys(groups))
	switch {
	case len(groups) == 0 && len(notes) > 0:
		return nil, fmt.Errorf("%s has no trace that can be read; %s", dir, strings.TrimSuffix(notes[0], "."))
	case len(groups) == 0:
		return nil, fmt.Errorf("%s has no %s files; write some with shunter bench --trace DIR", dir, trace.Extension)
	case latest == nil:
		return nil, fmt.Errorf("%s has no trace of the group %q, only of %s", dir, id, strings.Join(ids, ", "))
	case id == "" && len(ids) > 1:
		others := slices.DeleteFunc(ids, func(other string) bool { return other == latest.Group })
		notes = append(notes, fmt.Sprintf("This is the latest group in the directory. --group chooses another: %s.", few(others)))
	}
	g := newGroup(latest.Header, groups[latest.Group])
	if len(notes) > mostNamed {
		notes = append(notes[:mostNamed-1], "More files are left out.", notes[len(notes)-1])
	}
	g.notes = append(g.notes, notes...)
	return g, nil
}

func readFile(path string) (*trace.Trace, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return trace.Read(file)
}

// newGroup takes the latest of each rank's traces.
func newGroup(header trace.Header, traces []*trace.Trace) *group {
	g := &group{Header: header, ranks: make([]*rank, len(header.Hosts))}
	for _, t := range traces {
		if len(t.Hosts) != len(g.ranks) {
			g.notes = append(g.notes, fmt.Sprintf("A trace of rank %d is left out: it is of a group of %d ranks.", t.Rank, len(t.Hosts)))
		} else if old := g.ranks[t.Rank]; old == nil || t.Written.After(old.Written) {
			g.ranks[t.Rank] = newRank(t)
			g.Sharing = max(g.Sharing, t.Sharing)
		}
	}
	var missing, cut, unread []int
	reason := ""
	for number, r := range g.ranks {
		switch {
		case r == nil:
			missing = append(missing, number)
		case r.CutShort:
			cut = append(cut, number)
		case r.Unread != "":
			unread, reason = append(unread, number), r.Unread
		}
	}
	if missing != nil {
		g.notes = append(g.notes, fmt.Sprintf("There is no trace of %s. A rank that dies leaves none, and each host writes to its own disk.", g.names(missing...)))
	}
	if cut != nil {
		g.notes = append(g.notes, fmt.Sprintf("The trace of %s is cut short or damaged. What could be read is used.", g.names(cut...)))
	}
	if unread != nil {
		g.notes = append(g.notes, fmt.Sprintf("The rounds of %s could not be read from the device: %s.", g.names(unread...), reason))
	}
	return g
}

// traced returns the ranks that have a file.
func (g *group) traced() []*rank {
	return slices.DeleteFunc(slices.Clone(g.ranks), func(r *rank) bool { return r == nil })
}

// rank is a trace with what follows from it alone.
type rank struct {
	*trace.Trace
	turns map[uint32]turn
	// offsetNs moves the rank's times to the timeline.
	offsetNs int64
}

// turn is a rank's part in a round that it has sent.
type turn struct {
	*trace.Round
	// sentNs is when the letter went out, and heardNs when the wait for all others'
	// ended, if heard.
	sentNs, heardNs int64
	heard           bool
	// waitNs is the time of the round's waits.
	waitNs int64
	// ownNs is the time since the previous round's send in which the rank did not
	// wait, and outsideNs the part of that between steps. Both need timed.
	ownNs, outsideNs int64
	timed            bool
}

func newRank(t *trace.Trace) *rank {
	r := &rank{Trace: t, turns: map[uint32]turn{}}
	for i := range t.Rounds {
		now, sent := turn{Round: &t.Rounds[i]}, false
		for _, step := range now.Steps {
			switch {
			case step.Sends():
				now.sentNs, sent = step.EndNs(), true
			case step.Waits():
				now.waitNs += step.Ns
			}
			// The last waits before a failure may have ended without their letters.
			if step.Name == trace.Wait && (t.Failure == nil || i < len(t.Rounds)-2) {
				now.heardNs, now.heard = step.EndNs(), true
			}
		}
		if before, ok := r.turns[now.Number-1]; ok && sent {
			now.timeSince(before.sentNs, t.Rounds[max(i-overlapping, 0):i+1])
		}
		if sent {
			r.turns[now.Number] = now
		}
	}
	return r
}

// overlapping is how many earlier rounds may still take steps between two sends.
const overlapping = 2

func (t *turn) timeSince(fromNs int64, rounds []trace.Round) {
	t.ownNs, t.outsideNs, t.timed = t.sentNs-fromNs, t.sentNs-fromNs, true
	for _, round := range rounds {
		for _, step := range round.Steps {
			within := max(min(step.EndNs(), t.sentNs)-max(step.BeginNs, fromNs), 0)
			if t.outsideNs -= within; step.Waits() {
				t.ownNs -= within
			}
		}
	}
}

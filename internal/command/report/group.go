// Package report reads the traces of a group's ranks, finds what held the group
// up, and shows it on a page.
//
// Every finding rests on differences between the times of one rank, so the ranks'
// clocks need not agree. They are aligned only to draw the timeline.
package report

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/shunter-ep/shunter/internal/observe/trace"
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
	traces, notes, err := trace.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	groups, latest := map[string][]*trace.Trace{}, (*trace.Trace)(nil)
	for _, t := range traces {
		groups[t.Group] = append(groups[t.Group], t)
		if (id == "" || id == t.Group) && (latest == nil || t.Written.After(latest.Written)) {
			latest = t
		}
	}
	ids := slices.Sorted(maps.Keys(groups))
	switch {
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

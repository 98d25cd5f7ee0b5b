package trace

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// Extension ends the name of every file.
const Extension = ".trace"

// line is any line but the first. It has one of its fields.
type line struct {
	Received []int64 `json:"received,omitempty"`
	Rail     *Rail   `json:"rail,omitempty"`
	Round    *Round  `json:"round,omitempty"`
	Earlier  *Load   `json:"earlier,omitempty"`
	End      bool    `json:"end,omitempty"`
}

// Write encodes the trace, with the newest round first.
func (t *Trace) Write(w io.Writer) error {
	header := t.Header
	header.Format, header.Version = Format, Version
	buffered := bufio.NewWriter(w)
	encoder := json.NewEncoder(buffered)
	// The buffer keeps the first error for Flush.
	put := func(l line) { _ = encoder.Encode(l) }
	if err := encoder.Encode(header); err != nil {
		return err
	}
	if len(t.Received) > 0 {
		put(line{Received: t.Received})
	}
	for i := range t.Rails {
		put(line{Rail: &t.Rails[i]})
	}
	for i := range slices.Backward(t.Rounds) {
		put(line{Round: &t.Rounds[i]})
	}
	for i := range t.Earlier {
		put(line{Earlier: &t.Earlier[i]})
	}
	put(line{End: true})
	return buffered.Flush()
}

// Save writes the trace into a directory, which it makes if need be, and returns
// the file's path. An earlier file of the same rank and group stays until the new
// one is whole.
func (t *Trace) Save(dir string) (string, error) {
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return "", err
	}
	path := filepath.Join(dir, fmt.Sprintf("%s-rank%04d%s", t.Group, t.Rank, Extension))
	file, err := os.Create(path + ".part")
	if err != nil {
		return "", err
	}
	if err = errors.Join(t.Write(file), file.Close()); err == nil {
		err = os.Rename(file.Name(), path)
	}
	if err != nil {
		_ = os.Remove(file.Name())
		return "", err
	}
	return path, nil
}

// ReadDir reads the traces in a directory, and says of each unreadable one why.
func ReadDir(dir string) (traces []*Trace, skipped []string, err error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, nil, err
	}
	for _, entry := range entries {
		if !strings.HasSuffix(entry.Name(), Extension) {
			continue
		}
		if t, err := readFile(filepath.Join(dir, entry.Name())); err != nil {
			skipped = append(skipped, fmt.Sprintf("%s is left out: %v.", entry.Name(), err))
		} else {
			traces = append(traces, t)
		}
	}
	switch {
	case len(traces) > 0:
		return traces, skipped, nil
	case len(skipped) > 0:
		return nil, nil, fmt.Errorf("%s has no trace that can be read; %s", dir, strings.TrimSuffix(skipped[0], "."))
	}
	return nil, nil, fmt.Errorf("%s has no %s files; write some with shunter bench --trace DIR, or shunter.write_trace in Python", dir, Extension)
}

func readFile(path string) (*Trace, error) {
	// Opening a named pipe would wait for ever.
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, errors.New("it is not a regular file")
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return Read(file)
}

// longestLine is far beyond a header or a round of the largest group.
const longestLine = 16 << 20

// Read decodes as much of a file as is there. It fails only if the first line is
// not that of a trace.
func Read(r io.Reader) (*Trace, error) {
	lines := bufio.NewScanner(r)
	lines.Buffer(nil, longestLine)
	lines.Scan()
	if err := lines.Err(); err != nil {
		return nil, err
	}
	t := &Trace{}
	if err := t.readHeader(lines.Bytes()); err != nil {
		return nil, err
	}
	ended := false
	for !ended && lines.Scan() {
		var l line
		if json.Unmarshal(lines.Bytes(), &l) != nil || !t.add(&l) {
			t.CutShort = true
			continue
		}
		ended = l.End
	}
	t.CutShort = t.CutShort || !ended
	slices.Reverse(t.Rounds)
	return t, nil
}

func (t *Trace) readHeader(text []byte) error {
	var opening struct {
		Format  string
		Version int
	}
	if json.Unmarshal(text, &opening) != nil || opening.Format != Format {
		return errors.New("it is not a trace, or ends within its first line")
	}
	if opening.Version != Version {
		return fmt.Errorf("it has version %d of the format, but this Shunter reads version %d", opening.Version, Version)
	}
	err := json.Unmarshal(text, &t.Header)
	if err != nil || len(t.Hosts) > layout.MaxRanks || len(t.Nodes) != len(t.Hosts) || !t.has(t.Rank) || !t.has(t.Dead...) || !t.has(t.Lost...) ||
		t.Failure != nil && !t.has(t.Failure.Ranks...) {
		return errors.New("its first line is damaged")
	}
	return nil
}

// has reports whether the group has all these ranks.
func (t *Trace) has(ranks ...int) bool {
	return !slices.ContainsFunc(ranks, func(rank int) bool { return rank < 0 || rank >= len(t.Hosts) })
}

// add adds a line to the trace. It returns false if a value in the line is out of range.
func (t *Trace) add(l *line) bool {
	switch {
	case l.Received != nil:
		if len(l.Received) != len(t.Hosts) {
			return false
		}
		t.Received = l.Received
	case l.Rail != nil:
		if !t.has(l.Rail.Peer) {
			return false
		}
		t.Rails = append(t.Rails, *l.Rail)
	case l.Round != nil:
		if !t.valid(l.Round) {
			return false
		}
		t.Rounds = append(t.Rounds, *l.Round)
	case l.Earlier != nil:
		if !l.Earlier.valid() {
			return false
		}
		t.Earlier = append(t.Earlier, *l.Earlier)
	}
	return true
}

func (l *Load) valid() bool {
	if l.Layer != nil && (*l.Layer < 0 || *l.Layer >= layout.MaxLayers) ||
		l.Holds != nil && slices.ContainsFunc(*l.Holds, func(expert int) bool { return expert < 0 || expert >= l.Experts }) {
		return false
	}
	return l.Experts <= layout.MaxExperts && l.First >= 0 && l.First <= l.Experts && len(l.Rows) <= l.Experts-l.First
}

func (t *Trace) valid(r *Round) bool {
	if r.Load != nil && !r.Load.valid() {
		return false
	}
	return len(r.Steps) > 0 && !slices.ContainsFunc(r.Lags, func(l Lag) bool { return !t.has(l.Peer) }) &&
		!slices.ContainsFunc(r.Steps, func(s Step) bool { return s.Ns < 0 || s.Last != nil && !t.has(*s.Last) }) &&
		!slices.ContainsFunc(r.Sent, func(s Sent) bool { return s.Ns < 0 || s.Bytes < 0 || !t.has(s.Peer) })
}

package inputfile

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"slices"
	"strings"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

// Loads says how often a router chose each expert, in any unit.
type Loads struct {
	Experts int
	// Layers has Experts loads under each layer's number.
	Layers map[int][]float64
	// sparse marks loads that leave out the experts and layers without any.
	sparse bool
}

// IDs returns the layers' numbers in ascending order.
func (l *Loads) IDs() []int { return slices.Sorted(maps.Keys(l.Layers)) }

// ReadLoads adds up files of counts, and directories of traces. If experts is not 0, they must be of that many.
func ReadLoads(paths []string, experts int) (*Loads, error) {
	sum, table := &Loads{Layers: map[int][]float64{}}, (*Loads)(nil)
	source, tablePath := "--experts says", ""
	for _, path := range paths {
		l, err := readLoads(path)
		if err != nil {
			return nil, err
		}
		if !l.sparse && table == nil {
			if table, tablePath = l, path; experts == 0 {
				experts, source = l.Experts, path+" has"
			}
		}
		switch {
		case !l.sparse && l.Experts != experts:
			return nil, fmt.Errorf("%s has counts of %d experts, but %s %d", path, l.Experts, source, experts)
		case !l.sparse && !slices.Equal(l.IDs(), table.IDs()):
			return nil, fmt.Errorf("%s has %s, but %s has %s; only files of the same layers add up", path, l.Describe(), tablePath, table.Describe())
		}
		for layer, loads := range l.Layers {
			for expert, load := range loads {
				sum.put(layer, expert, load)
			}
		}
	}
	if experts > 0 && sum.Experts > experts {
		return nil, fmt.Errorf("there is a count for expert %d, but %s %d experts", sum.Experts-1, source, experts)
	}
	loaded := false
	sum.Experts = max(sum.Experts, experts)
	for layer, loads := range sum.Layers {
		sum.Layers[layer] = append(loads, make([]float64, sum.Experts-len(loads))...)
		loaded = loaded || slices.Max(loads) > 0
	}
	if !loaded {
		return nil, errors.New("every count is 0, so there is no load; record while the model serves or trains")
	}
	return sum, nil
}

// Describe says which layers there are.
func (l *Loads) Describe() string {
	ids := l.IDs()
	if len(ids) == 1 {
		return fmt.Sprint("only layer ", ids[0])
	}
	return fmt.Sprintf("%d layers from %d to %d", len(ids), ids[0], ids[len(ids)-1])
}

func readLoads(path string) (*Loads, error) {
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		return readTraces(path)
	}
	data, err := readFile(path)
	if err != nil {
		return nil, fmt.Errorf("loads file: %w", err)
	}
	l, err := parseLoads(data)
	if err != nil {
		return nil, fmt.Errorf("loads file %s: %w", path, err)
	}
	return l, nil
}

func parseLoads(data []byte) (l *Loads, err error) {
	l = &Loads{Layers: map[int][]float64{}}
	switch err = checkFormat(data); {
	case err != nil && bytes.Contains(data[:min(len(data), 512)], []byte("data.pkl")):
		err = errors.New(`PyTorch saved it; give what torch.load returns to shunter.eplb.plan_placements in Python, ` +
			`or save its "logical_count" with numpy.save`)
	case err != nil:
	case bytes.HasPrefix(data, []byte(`{"format":"shunter-trace"`)):
		err = errors.New("it is one rank's trace; give the folder that has the traces of all ranks")
	case bytes.HasPrefix(data, []byte(npyMagic)):
		err = l.readArray(data)
	default:
		err = l.readText(data)
	}
	switch {
	case err != nil:
		return nil, err
	case len(l.Layers) == 0:
		return nil, errors.New("it has no counts; write a row of them for each layer")
	case !l.sparse && likeIDs(slices.Collect(maps.Values(l.Layers))):
		return nil, fmt.Errorf("none of its %d rows has a number twice, as if each were a token's experts; give ids to --routing", len(l.Layers))
	}
	return l, nil
}

func (l *Loads) readText(data []byte) error {
	text, err := decode(data)
	if err != nil {
		return err
	}
	if jsonStart.MatchString(text) {
		return l.readJSON(text)
	}
	lines, err := splitLines(text)
	if err != nil {
		return err
	}
	// JSON allows no comment or Markdown fence above it.
	if i := slices.IndexFunc(lines, func(l line) bool { return jsonLine.MatchString(l.text) }); i >= 0 {
		return lines[i].errorf("JSON starts here, but other text comes before it; keep only the JSON")
	}
	return l.readLines(lines)
}

// put adds to an expert's load.
func (l *Loads) put(layer, expert int, load float64) {
	loads := l.Layers[layer]
	loads = append(loads, make([]float64, max(expert+1-len(loads), 0))...)
	loads[expert] += load
	l.Layers[layer], l.Experts = loads, max(l.Experts, len(loads))
}

// add is put for what a file says.
func (l *Loads) add(layer, expert int, load float64) error {
	switch {
	case layer >= layout.MaxLayers && !l.sparse:
		return fmt.Errorf("there are more than %d layers; if each row has a token's experts, give the file to --routing", layout.MaxLayers)
	case layer < 0 || layer >= layout.MaxLayers:
		return fmt.Errorf("the layer is %d, but must be from 0 to %d", layer, layout.MaxLayers-1)
	case expert < 0 || expert >= layout.MaxExperts:
		return fmt.Errorf("the expert is %d, but must be from 0 to %d", expert, layout.MaxExperts-1)
	case math.IsNaN(load) || math.IsInf(load, 0):
		return errors.New("the count is missing or infinite; write 0 for no load")
	case load < 0:
		return fmt.Errorf("the count is %.12g, but none may be negative; if these are expert ids, give the file to --routing", load)
	}
	l.put(layer, expert, load)
	return nil
}

// readArray takes the last dimension for the experts, and adds up over the first of three.
func (l *Loads) readArray(data []byte) error {
	a, err := parseArray(data)
	if err != nil {
		return err
	}
	if len(a.dims) < 1 || len(a.dims) > 3 {
		return fmt.Errorf("the array's shape is (%.60s); save counts with the shape (layers, experts) or (steps, layers, experts)", a.shape)
	}
	dims := append([]int{1}, a.dims...)
	layers, experts := dims[len(dims)-2], dims[len(dims)-1]
	// Recorders save ids as (tokens, layers, top-k), which would otherwise add up like steps.
	if len(a.dims) == 3 && experts <= usualTopK {
		rows := make([][]float64, min(a.elements()/max(experts, 1), layout.MaxLayers))
		for i := range len(rows) * experts {
			rows[i/experts] = append(rows[i/experts], a.at(i))
		}
		if likeIDs(rows) {
			return fmt.Errorf("none of its first %d rows has a number twice, as if each were a token's experts; "+
				"count the ids of each layer with numpy.bincount, or give one layer's ids to --routing", len(rows))
		}
	}
	for i := range a.elements() {
		layer, expert := i/experts%layers, i%experts
		if err := l.add(layer, expert, a.at(i)); err != nil {
			return fmt.Errorf("layer %d, expert %d: %w", layer, expert, err)
		}
	}
	return nil
}

// likeIDs reports whether no row repeats a number, where counts as small as these would
// have done so many times by chance.
func likeIDs(rows [][]float64) bool {
	if len(rows) < enoughRows || len(rows[0]) > usualTopK || repeating(rows) > 0 {
		return false
	}
	// Columns of counts differ from each other, so chance goes by each pair of them.
	columns := make([]map[float64]float64, len(rows[0]))
	expected := 0.0
	for expert := range columns {
		columns[expert] = map[float64]float64{}
		for _, row := range rows {
			columns[expert][row[expert]]++
			for _, earlier := range columns[:expert] {
				expected += earlier[row[expert]] / float64(len(rows))
			}
		}
	}
	return expected >= 12
}

// What a name in a file stands for.
const (
	layerName  = "layer"
	expertName = "expert"
	countName  = "count"
)

var meanings = func() map[string]string {
	all := map[string]string{}
	for _, suffix := range []string{"", "s", "id", "idx", "index", "no", "number"} {
		all["layer"+suffix], all["moelayer"+suffix] = layerName, layerName
		all["expert"+suffix], all["logicalexpert"+suffix] = expertName, expertName
	}
	for _, name := range []string{"count", "load", "token", "numtoken", "tokencount", "logicalcount", "expertcount", "expertload", "weight", "hit"} {
		all[name], all[name+"s"] = countName, countName
	}
	return all
}()

// meaning returns what a name stands for, however it is spelt, or "".
func meaning(name string) string {
	return meanings[strings.Map(func(r rune) rune {
		if r == '_' || r == '-' || r == '.' || r == ' ' || r == '\u00A0' || r == '#' {
			return -1
		}
		return r
	}, strings.ToLower(name))]
}

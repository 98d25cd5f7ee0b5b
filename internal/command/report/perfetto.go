package report

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
)

// event is one of the Trace Event format, whose times are in microseconds.
type event struct {
	Name     string         `json:"name"`
	Category string         `json:"cat,omitempty"`
	Phase    string         `json:"ph"`
	Process  int            `json:"pid"`
	Thread   int            `json:"tid"`
	At       float64        `json:"ts"`
	Duration *float64       `json:"dur,omitempty"`
	Args     map[string]any `json:"args,omitempty"`
}

// writePerfetto writes every step, with a process for each rank. The ranks must
// have had their clocks aligned.
func (g *group) writePerfetto(w io.Writer) error {
	// The buffer keeps the first error for Flush.
	buffered := bufio.NewWriter(w)
	encoder, separator := json.NewEncoder(buffered), ""
	_, _ = buffered.WriteString(`{"displayTimeUnit":"ns","traceEvents":[` + "\n")
	for _, r := range g.traced() {
		put := func(e event) {
			// Perfetto keeps the number 0 for the system.
			e.Process, e.Thread = r.Rank+1, r.Rank+1
			_, _ = buffered.WriteString(separator)
			_ = encoder.Encode(e)
			separator = ","
		}
		put(event{Name: "process_name", Phase: "M", Args: map[string]any{"name": g.names(r.Rank)}})
		put(event{Name: "thread_name", Phase: "M", Args: map[string]any{"name": "steps"}})
		for _, round := range r.Rounds {
			var at float64
			for _, step := range round.Steps {
				args := map[string]any{"round": round.Number, "wave": round.Wave}
				if step.Last != nil {
					args["last to arrive"] = *step.Last
				}
				at = float64(step.BeginNs+r.offsetNs) / 1e3
				put(event{Name: fmt.Sprint(round.Kind, " ", step.Name), Category: round.Kind, Phase: "X", At: at, Duration: new(float64(step.Ns) / 1e3), Args: args})
			}
			if round.Load != nil {
				put(event{Name: "experts", Phase: "C", At: at, Args: map[string]any{"rows": rowsOf(round.Load)}})
			}
		}
	}
	_, _ = buffered.WriteString("]}\n")
	return buffered.Flush()
}

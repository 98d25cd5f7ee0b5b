package soak

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/faulty"
)

// fault is one way to make a run harder. It has hooks, or else outages.
type fault struct {
	name string
	// network adds the fault to those of every rank's endpoint.
	network func(*faulty.Faults)
	// beforeCall runs on every rank before call 0, the dispatch, and call 1, the
	// combine. It makes its choices with job.random.
	beforeCall func(ctx context.Context, r *rank, iteration, call int)
	outages    []outageKind
}

type faults []fault

var allFaults = faults{
	{name: "delay", network: func(f *faulty.Faults) {
		f.Delay, f.SentDelay = 500*time.Microsecond, 5*time.Millisecond
		f.StallChance, f.Stall, f.RepeatChance = 0.01, 10*time.Millisecond, 0.05
	}},
	{name: "reorder", network: func(f *faulty.Faults) { f.Reorder = time.Millisecond }},
	{name: "late", beforeCall: comeLate},
	{name: railFault, network: func(*faulty.Faults) {}, beforeCall: loseRail},
	{name: "freeze", outages: []outageKind{freezes}},
	{name: "kill", outages: []outageKind{dies}},
}

const railFault = "rail"

// loseRail takes one rail from every rank of one node, early in the run. Half of
// them get an error from it, and the others' writes vanish in silence.
func loseRail(_ context.Context, r *rank, iteration, call int) {
	j, t := r.local.job, r.Topology()
	random := j.random(forRails, 0)
	if iteration != min(1+random.IntN(4), j.Iterations) || call != 0 || t.Node[r.Rank()] != random.IntN(t.Nodes()) {
		return
	}
	choice, faults := random.IntN(transport.MaxRails), r.local.faults.network()
	links := &faults.Cut
	if (t.Local[r.Rank()]+random.IntN(2))%2 == 0 {
		links = &faults.Dead
	}
	for _, peer := range t.Linked(r.Rank()) {
		if rails := len(r.endpoint.Rails(peer)); rails > 1 {
			*links = append(*links, faulty.Link{Peer: peer, Rail: choice % rails})
		}
	}
	r.endpoint.Set(faults)
}

// comeLate holds one rank back before one call in eight, well within the deadline.
func comeLate(ctx context.Context, r *rank, iteration, call int) {
	random := r.local.job.random(forLateness, 2*iteration+call)
	if random.IntN(8) != 0 || random.IntN(r.Size()) != r.Rank() {
		return
	}
	r.found.LateCalls++
	longest := min(100*time.Millisecond, r.local.settings.Timeout/4)
	select {
	case <-time.After(time.Duration(random.Float64() * float64(longest))):
	case <-ctx.Done():
	}
}

// findFaults returns the named faults, each once.
func findFaults(names []string) (found faults, err error) {
	for _, name := range names {
		name = strings.ToLower(strings.TrimSpace(name))
		i := slices.Index(allFaults.names(), name)
		if i < 0 {
			return nil, fmt.Errorf("--fault is %q, but must be one of %s", name, strings.Join(allFaults.names(), ", "))
		}
		if !slices.Contains(found.names(), name) {
			found = append(found, allFaults[i])
		}
	}
	return found, nil
}

func (list faults) names() []string {
	names := make([]string, len(list))
	for i, f := range list {
		names[i] = f.name
	}
	return names
}

// onNetwork returns the name of a fault that needs a network, or "".
func (list faults) onNetwork() string {
	for _, f := range list {
		if f.network != nil {
			return f.name
		}
	}
	return ""
}

// network returns the faults that an endpoint has from the start.
func (list faults) network() (all faulty.Faults) {
	for _, f := range list {
		if f.network != nil {
			f.network(&all)
		}
	}
	return all
}

// wrap puts the faults between a rank and its network.
func (list faults) wrap(inner transport.Endpoint, seed uint64) *countingEndpoint {
	return &countingEndpoint{Endpoint: faulty.Wrap(inner, seed, list.network()), unacknowledged: map[faulty.Link]int64{}}
}

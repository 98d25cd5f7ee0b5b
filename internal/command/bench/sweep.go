package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/shunter-ep/shunter/internal/command/support/spawn"
	"github.com/shunter-ep/shunter/internal/engine"
)

// variables are SHUNTER_ variables with their values.
type variables map[string]string

// assignments lists them as NAME=value, by name.
func (v variables) assignments() (all []string) {
	for _, name := range slices.Sorted(maps.Keys(v)) {
		all = append(all, name+"="+v[name])
	}
	return all
}

func (v variables) with(others variables) variables {
	both := variables{}
	maps.Copy(both, v)
	maps.Copy(both, others)
	return both
}

func (v variables) String() string { return cmp.Or(strings.Join(v.assignments(), " "), "the defaults") }

// trial is the time of a dispatch and a combine with some variables set.
type trial struct {
	Variables  variables `json:"variables"`
	DispatchUs float64   `json:"dispatch_us,omitempty"`
	CombineUs  float64   `json:"combine_us,omitempty"`
	// Skipped says why the job cannot run with them.
	Skipped string `json:"skipped,omitempty"`
}

func (t trial) us() float64 { return t.DispatchUs + t.CombineUs }

// sweep is the result of --sweep.
type sweep struct {
	Best       variables `json:"best"`
	BestUs     float64   `json:"best_us"`
	DefaultsUs float64   `json:"defaults_us"`
	Trials     []trial   `json:"trials"`
}

const (
	// noise is the ratio of two times below which neither setting is preferred.
	noise = 1.03
	// rematches is how often the defaults and the winner are timed again, in turn.
	// The first time of a winner flatters it. All its new times must beat all of theirs.
	rematches = 3
)

// search tries each knob in turn with the best of the earlier ones. Its Best has only
// the variables that beat the defaults.
func search(knobs []knob, time func(variables) (trial, error)) (*sweep, error) {
	s := &sweep{Best: variables{}}
	try := func(v variables) (trial, error) {
		t, err := time(v)
		if t.Variables = v; err == nil && t.Skipped != "" && len(v) == 0 {
			err = errors.New(t.Skipped)
		}
		s.Trials = append(s.Trials, t)
		return t, err
	}
	best, err := try(variables{})
	if err != nil {
		return nil, err
	}
	s.DefaultsUs, s.BestUs = best.us(), best.us()
	for _, k := range knobs {
		before := best
		for _, value := range k.Values {
			t, err := try(before.Variables.with(variables{k.Name: value}))
			if err != nil {
				return nil, err
			}
			if t.Skipped == "" && t.us()*noise < before.us() && t.us() < best.us() {
				best = t
			}
		}
	}
	if len(best.Variables) == 0 {
		return s, nil
	}
	var times [2][]float64
	for i := range 2 * rematches {
		t, err := try([]variables{{}, best.Variables}[i%2])
		if err != nil || t.Skipped != "" {
			return s, err
		}
		times[i%2] = append(times[i%2], t.us())
	}
	slices.Sort(times[0])
	slices.Sort(times[1])
	s.DefaultsUs, s.BestUs = times[0][rematches/2], times[0][rematches/2]
	if winner := times[1][rematches/2]; winner*noise < s.DefaultsUs && times[1][rematches-1] < times[0][0] {
		s.Best, s.BestUs = best.Variables, winner
	}
	return s, nil
}

var errWrong = errors.New("a trial gave a wrong result")

// sweep adds a sweep to the report of a run with the defaults.
func (u *run) sweep(ctx context.Context, all *localRanks, groups []*engine.Group, result *report) error {
	knobs, current, err := all.knobs(ctx, u.launcher.Settings())
	if err == nil && all.whole() {
		// Their heaps and hardware queues are wanted for the trials.
		err = spawn.Close(groups)
	}
	if err != nil {
		return err
	}
	trials := 0
	result.Sweep, err = search(knobs, func(v variables) (trial, error) {
		trials++
		u.progress.Within(fmt.Sprint("trial ", trials))
		u.progress.Begin("setting up")
		var r *report
		failure := u.launcher.Rejoin(ctx, groups, v, func(groups []*engine.Group) (err error) {
			r, err = u.measure(ctx, all.job, groups, (*localRanks).measureTimes)
			return err
		})
		// If the first groups have failed too, it is not the variables' fault.
		reasons, err := gather(ctx, all, func(*rank) string { return oneLine(failure) })
		switch reason := cmp.Or(reasons...); {
		case err != nil || ctx.Err() != nil:
			return trial{}, cmp.Or(context.Cause(ctx), failure, err)
		case reason != "":
			return trial{Skipped: reason}, nil
		case r.Wrong != "":
			result.Wrong = fmt.Sprintf("with %v, %s", v, r.Wrong)
			return trial{}, errWrong
		}
		return trial{DispatchUs: r.Dispatch.MedianUs, CombineUs: r.Combine.MedianUs}, nil
	})
	switch {
	case errors.Is(err, errWrong):
		result.Sweep = nil
	case err != nil:
		return err
	default:
		result.Sweep.Best = current.with(result.Sweep.Best)
	}
	return nil
}

func oneLine(err error) string {
	if err == nil {
		return ""
	}
	return strings.Join(strings.Fields(strings.TrimPrefix(err.Error(), "shunter: ")), " ")
}

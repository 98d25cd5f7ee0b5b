package bench

import (
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/device/cpu/simd"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/engine/config"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

func TestTheSearchKeepsOnlyWhatWinsAgain(t *testing.T) {
	knobs := []knob{{"A", []string{"1", "2"}}, {"B", []string{"1", "2"}}}
	for _, c := range []struct {
		// times has the successive times of each setting; the last repeats. Others take 100, and 0 cannot run.
		times map[string][]float64
		best  string
		over  float64
	}{
		{map[string][]float64{"A=1": {98}}, "the defaults", 1},
		{map[string][]float64{"A=1": {0}, "B=2": {80}}, "B=2", 1.25},
		{map[string][]float64{"A=1": {70}, "A=2": {69}, "A=2 B=1": {50}}, "A=2 B=1", 2},
		{map[string][]float64{"A=1": {50, 50, 101, 99}}, "the defaults", 1},
		{map[string][]float64{"A=1": {50, 50, 101, 50}}, "the defaults", 1},
		{map[string][]float64{"the defaults": {200, 100}}, "the defaults", 1},
	} {
		s, err := search(knobs, func(v variables) (trial, error) {
			times := c.times[v.String()]
			switch {
			case times == nil:
				return trial{DispatchUs: 60, CombineUs: 40}, nil
			case times[0] == 0:
				return trial{Skipped: "it cannot run"}, nil
			}
			c.times[v.String()] = times[min(1, len(times)-1):]
			return trial{DispatchUs: times[0]}, nil
		})
		if err != nil || s.Best.String() != c.best || s.DefaultsUs/s.BestUs != c.over {
			t.Errorf("wanted %s at %v, got %+v and %v", c.best, c.over, s, err)
		}
	}
}

const tiny = "--ranks-per-node 2 --tokens 3 --hidden 8 --topk 2 --experts 6 --iters 1 "

func TestASweepTriesRealVariables(t *testing.T) {
	testenv.From(t, testenv.Full)
	for flags, tried := range map[string]string{
		"--device cpu --processes --nodes 2 --shared --placement " + writeFile(t, `{"version": 1, "experts": 6, "ranks": [[0, 1], [2, 3], [4, 5], [0]]}`): "SHUNTER_HEAP",
		"--device cuda --heap 32MiB --ranks-per-node 1": "SHUNTER_SMS",
	} {
		if strings.Contains(flags, "cuda") {
			needGPU(t)
		}
		s, ran := verified(t, tiny+"--sweep "+flags).Sweep, false
		for _, trial := range s.Trials {
			ran = ran || trial.Variables[tried] != "" && trial.DispatchUs > 0 && trial.CombineUs > 0
			if trial.Variables["SHUNTER_HEAP"] != "" && strings.Contains(flags, "--heap") {
				t.Errorf("%v overrides a flag", trial.Variables)
			}
			for name := range trial.Variables {
				settings := engine.Settings{Getenv: func(asked string) string { return either(asked == name, "nonsense", "") }}
				if settings.Resolve() == nil {
					t.Errorf("set-up does not read %s", name)
				}
			}
		}
		if !ran || s.DefaultsUs < s.BestUs || s.BestUs <= 0 {
			t.Errorf("%s gave %+v", flags, s)
		}
	}
}

// A token's 8 returned rows of 540 KB fit in a slot of the default heap, but not of a quarter.
func TestATrialThatCannotRunIsSkipped(t *testing.T) {
	testenv.From(t, testenv.Full)
	s := verified(t, tiny+"--device cpu --sweep --processes --late-weights --tokens 1 --hidden 270000 --topk 8 --experts 8", "SHUNTER_KERNELS="+simd.Available()[0]).Sweep
	if small := s.Trials[1]; small.Variables["SHUNTER_HEAP"] != "16MiB" || !strings.Contains(small.Skipped, "does not fit in a slot") || s.Best["SHUNTER_HEAP"] == "16MiB" {
		t.Errorf("%+v", s)
	}
}

func TestAShellCanReadASweep(t *testing.T) {
	stdout, stderr, status := execute(t, tiny+"--device cpu --sweep", "SHUNTER_KERNELS=portable")
	var exported []string
	for line := range strings.Lines(stdout) {
		if assignment, ok := strings.CutPrefix(line, "export "); ok {
			exported = append(exported, strings.TrimSpace(assignment))
		} else if line[0] != '#' {
			t.Errorf("%q is not a comment", line)
		}
	}
	if status != 0 || len(exported) != 2 || !strings.Contains(stdout, "# The defaults ") {
		t.Fatalf("exit status %d with %s%s", status, stdout, stderr)
	}
	heap, err := config.ParseBytes(strings.TrimPrefix(exported[0], "SHUNTER_HEAP="))
	if r := verified(t, tiny+"--device cpu", exported...); err != nil || r.Kernels != "portable" || r.HeapBytes > heap || r.HeapBytes < heap/2 {
		t.Errorf("%v gave the %s kernels and a heap of %d", exported, r.Kernels, r.HeapBytes)
	}
}

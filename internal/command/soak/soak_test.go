package soak

import (
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/command/support/spawn"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// says requires a run to pass, and its text to match each pattern.
func says(t *testing.T, flags string, patterns ...string) {
	t.Helper()
	stdout, stderr, status := execute(t, flags)
	for _, pattern := range patterns {
		if status != 0 || !regexp.MustCompile(pattern).MatchString(stdout) {
			t.Fatalf("no %q, with exit status %d, in\n%s%s", pattern, status, stdout, stderr)
		}
	}
}

func TestIterationsCoverEveryMode(t *testing.T) {
	t.Parallel()
	want := []string{"nodes of 2 1", `full shape 2\b`, "passed +80 iterations"}
	for mode := range strings.SplitSeq("bf16,bulk,by expert,by rank,cast,decode,dropped choices,fixed stride,fp16 sums,fp32 sums,fp8,node sums,rank sums,routing map,reused plan,shared,split", ",") {
		want = append(want, mode+" [1-9]")
	}
	says(t, "--device cpu --nodes 2,1 --tokens 12 --hidden 200 --heap 16MiB --rounds 80 --full-every 40", want...)
}

func TestFaultsLeaveProcessesExact(t *testing.T) {
	says(t, small+"--processes --rounds 20 --fault delay,reorder,late", "passed +20 iterations", "late acknowledgements [1-9]", "calls? held back")
}

func TestLostRailsLeaveIterationsExact(t *testing.T) {
	t.Parallel()
	if r, stderr := soak(t, true, small+"--rounds 10 --fault rail,reorder"); r.LostRails != 2 || strings.Count(stderr, "a rail between") != 2 {
		t.Errorf("got %+v and %q", r, stderr)
	}
	if r, _ := soak(t, false, small+"--rounds 2 --fault rail --rails 1"); !strings.Contains(r.Failure, "no rail was lost") {
		t.Error(r.Failure)
	}
}

func TestTheGroupOutlivesFreezesAndKills(t *testing.T) {
	t.Parallel()
	for name, flags := range map[string]string{"goroutines": "--nodes 3", "processes": "--processes"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r, _ := soak(t, true, small+"--rounds 24 --fault freeze,kill,reorder "+flags, shortDeadline)
			if r.Iterations != 24 || r.Errors != 0 || r.Recoveries < 2 || len(r.LostRanks) != 1 || r.RecoverySeconds == 0 {
				t.Errorf("got %+v", r)
			}
		})
	}
}

func TestOnTheGPU(t *testing.T) {
	t.Parallel()
	needGPU(t)
	r, _ := soak(t, true, small+"--device cuda --heap 32MiB --ranks-per-node 1 --processes --sms 1 --rounds 8 --full-every 8")
	if r.Device != device.CUDA || r.Iterations != 8 || r.Growth.GPUPoolBytes != 0 || r.Growth.GPUMappedBytes != 0 {
		t.Errorf("got %+v", r)
	}
}

func TestEachScenarioPassesAndCanFail(t *testing.T) {
	t.Parallel()
	for _, name := range scenarioNames() {
		t.Run(name, func(t *testing.T) {
			if name == "stall" {
				testenv.From(t, testenv.Full)
			}
			flags := "--device cpu --nodes 2 --ranks-per-node 2 --tokens 12 --hidden 200 --rounds 6 --scenario " + name
			if !findScenario(name).manyRanks {
				flags += " --heap 16MiB"
			}
			soak(t, true, flags, shortDeadline, "SHUNTER_RANKS_PER_NODE=2")
			r, _ := soak(t, false, flags, shortDeadline, plantVariable+"=byte")
			if r.WrongIterations != 1 || r.Hangs+r.Errors != 0 || !strings.Contains(r.Failure, "rank 3") {
				t.Errorf("got %+v", r)
			}
		})
	}
}

func TestAScenarioFailsWithoutItsHazard(t *testing.T) {
	if r, _ := soak(t, false, small+"--scenario reorder --rails 1 --rounds 2"); !strings.Contains(r.Failure, "more than one rail") {
		t.Error(r.Failure)
	}
}

func TestThePrintedCommandRepeatsAFailure(t *testing.T) {
	first, stderr := soak(t, false, small+"--seed 9 --rounds 10 --fault late --processes", plantVariable+"=guard")
	flags, ok := strings.CutPrefix(first.Repeat, "shunter soak ")
	if !ok || !strings.Contains(stderr, first.Repeat) || !strings.Contains(first.Failure, "written outside") {
		t.Fatalf("got %+v and %q", first, stderr)
	}
	if again, _ := soak(t, false, flags, plantVariable+"=guard"); again.Failure != first.Failure || again.Iterations != plantedIteration {
		t.Errorf("%s gave %q in %d iterations, not %q", first.Repeat, again.Failure, again.Iterations, first.Failure)
	}
}

func TestALeakFails(t *testing.T) {
	r, _ := soak(t, false, small+"--rounds 4", plantVariable+"=leak")
	for _, want := range []string{"Go's heap", "descriptors", "goroutines"} {
		if r.Errors != 1 || !strings.Contains(r.Failure, want) {
			t.Errorf("%d errors, and no word of %s in %q", r.Errors, want, r.Failure)
		}
	}
}

func TestALeakOnTheGPUFails(t *testing.T) {
	t.Parallel()
	needGPU(t)
	r, _ := soak(t, false, small+"--device cuda --heap 32MiB --nodes 1 --ranks-per-node 1 --sms 1 --rounds 4", plantVariable+"=gpu leak")
	for _, want := range []string{"of the GPU's pool", "of mapped GPU memory"} {
		if r.Errors != 1 || r.Growth.GPUPoolBytes < 1<<20 || !strings.Contains(r.Failure, want) {
			t.Errorf("no word of %s in %+v", want, r)
		}
	}
	if grown := (usage{GPUTotalBytes: 1 << 40}).beyond(usage{}); grown != "" {
		t.Errorf("the memory of other processes counts as a leak of %s", grown)
	}
}

func TestAHangIsCounted(t *testing.T) {
	t.Parallel()
	// The stuck rank has a peer whose wait ends, or only the watchdog.
	for name, flags := range map[string]string{"peer": "--ranks-per-node 2", "alone": "--ranks-per-node 1"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r, _ := soak(t, false, small+"--nodes 1 --rounds 10 "+flags, plantVariable+"=hang", "SHUNTER_TIMEOUT=2")
			if r.Hangs != 1 || r.Errors != 0 || r.Repeat == "" {
				t.Errorf("got %+v", r)
			}
		})
	}
}

func TestADeadProcessIsAnError(t *testing.T) {
	r, _ := soak(t, false, small+"--processes --rounds 10", plantVariable+"=death")
	if r.Errors != 1 || r.Hangs != 0 || !strings.Contains(r.Failure, "rank 3") {
		t.Errorf("got %+v", r)
	}
}

func TestBadFlagsAreRefused(t *testing.T) {
	for flags, want := range map[string]string{
		"--fault delay,typo":                        `--fault is "typo", but must be one of delay, reorder, late`,
		"--scenario typo":                           `must be one of soak, scale, config, reorder`,
		"--fault reorder --nodes 1":                 "acts between nodes",
		"--fault kill --nodes 1 --ranks-per-node 1": "a rank to spare",
		"--rounds 0":                                "from 1 to",
		"--full-every -1":                           "0 or more",
		"--hidden 99999999":                         "from 1 to 524288",
		"--tokens 500000 --hidden 16384":            "is free",
	} {
		if _, stderr, status := execute(t, small+flags); status != 1 || !strings.Contains(stderr, want) {
			t.Errorf("%s gave exit status %d and %q", flags, status, stderr)
		}
	}
}

func TestIterationsFollowFromTheSeedAndFitTheirMemory(t *testing.T) {
	for _, nodes := range [][]int{{0}, {0, 0, 0, 1}, slices.Repeat([]int{0}, 37)} {
		j := &job{Nodes: nodes, Seed: 5, Tokens: 6, Hidden: 4000}
		one, two, other := schedule{job: j}, schedule{job: j}, schedule{job: &job{Nodes: nodes, Seed: 6, Tokens: 6, Hidden: 4000}}
		for number := 1; number <= 100; number++ {
			x := one.iteration(number)
			if !reflect.DeepEqual(x, two.iteration(number)) || x.seed == other.iteration(number).seed {
				t.Fatalf("%v does not follow from the seed", x)
			}
			if err := x.shape.Check(len(nodes)); err != nil || x.bytes(x.hidden) > j.smallBytes() {
				t.Fatalf("%v needs %d bytes of %d: %v", x, x.bytes(x.hidden), j.smallBytes(), err)
			}
		}
	}
}

func TestTheFullShapeIsNotCut(t *testing.T) {
	j := &job{Nodes: slices.Concat(slices.Repeat([]int{0}, 8), slices.Repeat([]int{1}, 8)), Tokens: 256, Hidden: 2048, Iterations: 1, FullEvery: 1}
	if x := j.draw(1, nil); x.hidden != 7168 || x.Tokens(15) != 4096 {
		t.Errorf("got %v", x)
	}
	site := &spawn.Site{Device: device.CUDA, Here: j.Nodes, Processes: true, GPUs: 1, HeapBytes: 1 << 30, HostBytes: 120 << 30, GPUBytes: 78 << 30}
	if err := j.fits(site); err != nil {
		t.Error(err)
	}
	if site.GPUBytes = 24 << 30; j.fits(site) == nil {
		t.Error("it fits in 24 GiB")
	}
}

func TestLongRuns(t *testing.T) {
	testenv.From(t, testenv.Long)
	for name, flags := range map[string]string{
		"4x8":       "--nodes 4 --ranks-per-node 8 --rounds 10000",
		"soak":      "--scenario soak",
		"scale":     "--scenario scale",
		"scale 4x8": "--scenario scale --nodes 4",
		"config":    "--scenario config",
		"waves":     "--scenario config --tokens 16 --hidden 7168",
		"reorder":   "--scenario reorder",
		"stall":     "--scenario stall --processes",
		"outages":   "--nodes 2 --ranks-per-node 4 --processes --rounds 3000 --fault delay,rail,freeze,kill",
	} {
		t.Run(name, func(t *testing.T) {
			r, _ := soak(t, true, "--device cpu "+flags)
			t.Logf("%d iterations on %d ranks in %.0f s", r.Iterations, r.Ranks, r.Seconds)
		})
	}
}

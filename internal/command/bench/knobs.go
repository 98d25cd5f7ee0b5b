package bench

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/shunter-ep/shunter/internal/command/support/spawn"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/device/cpu/simd"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/engine/config"
	"github.com/shunter-ep/shunter/internal/network/transport/choose"
)

// knob is a variable that changes speed, with the values to try besides its default.
type knob struct {
	Name   string
	Values []string
}

// sweepSite returns the site as a sweep's trial finds it. Processes keep their first
// heaps, beside the trial's.
func sweepSite(site spawn.Site, heap int64) *spawn.Site {
	if !site.Processes {
		site.HeapBytes = 0
	}
	site.HeapBytes += heap
	return &site
}

// mostHeap returns the largest heap that a sweep has the memory to try.
func (j *job) mostHeap(site *spawn.Site) int64 {
	heap := 4 * config.DefaultHeap(site.Device)
	for heap > config.DefaultHeap(site.Device) && j.fits(sweepSite(*site, heap)) != nil {
		heap /= 2
	}
	return heap
}

func heapText(bytes int64) string {
	if bytes%(1<<20) == 0 {
		return fmt.Sprint(bytes>>20, "MiB")
	}
	return fmt.Sprint(bytes)
}

// choices is what a rank would sweep, and the values that are in force on it.
type choices struct {
	Knobs   []knob
	Current variables
}

// knobs returns those of rank 0's choices that all ranks have.
func (c *localRanks) knobs(ctx context.Context, given engine.Settings) ([]knob, variables, error) {
	all, err := gather(ctx, c, func(r *rank) choices { return r.choices(&given) })
	if err != nil {
		return nil, nil, err
	}
	knobs := all[0].Knobs
	for _, theirs := range all[1:] {
		for i, k := range theirs.Knobs {
			knobs[i].Values = slices.DeleteFunc(knobs[i].Values, func(value string) bool { return !slices.Contains(k.Values, value) })
		}
		for name, value := range all[0].Current {
			if theirs.Current[name] != value {
				delete(all[0].Current, name)
			}
		}
	}
	return knobs, all[0].Current, nil
}

// choices lists the same knobs on every rank. A setting that was given has no values to try.
func (r *rank) choices(given *engine.Settings) choices {
	info, c := r.Device().Info(), choices{Current: variables{}}
	add := func(name string, held bool, current string, values ...string) {
		if current != "" && current != "0" {
			c.Current[name] = current
		}
		c.Knobs = append(c.Knobs, knob{name, slices.DeleteFunc(values, func(value string) bool { return held || value == current })})
	}
	kernels, sms := simd.Available(), []string(nil)
	if info.Kind == device.CUDA {
		// Any GPU that runs Hopper's kernels runs Ampere's, and none has 1024 multiprocessors.
		if kernels, sms = []string{"ampere"}, []string{"8", "32", "64", "1024"}; r.local.Decode {
			sms = []string{"16", "32", "64", "1024"}
		}
	}
	add("SHUNTER_KERNELS", given.Kernels != config.Auto, info.Kernels, kernels...)
	add("SHUNTER_SMS", given.SMs != 0, fmt.Sprint(given.SMs), sms...)

	usual := config.DefaultHeap(info.Kind)
	var heaps []string
	for heap := usual / 4; heap <= r.local.MostHeap; heap *= 2 {
		heaps = append(heaps, heapText(heap))
	}
	heap := heapText(cmp.Or(given.Heap, usual))
	if given.Heap == 0 && r.HeapBytes() > usual {
		heap = "" // Set-up has raised the default to its minimum.
	}
	add("SHUNTER_HEAP", given.Heap != 0, heap, heaps...)

	// Set-up takes TCP only if there is nothing else.
	var transports, rails []string
	if now := r.Transport(); now != "" && now != choose.TCP {
		transports, rails = []string{choose.Verbs, choose.Fabric, choose.TCP}, []string{"1", "2", "4"}
	}
	add("SHUNTER_TRANSPORT", given.Transport != config.Auto, r.Transport(), transports...)
	add("SHUNTER_RAILS", given.Rails != 0, fmt.Sprint(given.Rails), rails...)
	return c
}

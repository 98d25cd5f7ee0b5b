package place

import (
	"fmt"
	"math"

	"github.com/shunter-ep/shunter/internal/command/support/cli"
)

// The picture's size and margins, in pixels, and its colours.
const (
	width, height            = 960, 400
	left, right, top, bottom = 64, 24, 92, 52

	beforeColor, afterColor = "#c62f2f", "#2563b0"
	inkColor, quietColor    = "#1c2330", "#596273"
)

// picture returns an SVG chart with each layer's imbalance before and after, joined by a line.
func (r *report) picture() (svg []byte) {
	add := func(format string, args ...any) { svg = append(fmt.Appendf(svg, format, args...), '\n') }
	peak := max(r.before(), r.RankImbalance, 1.05)
	tick := roundStep((peak - 1) / 5)
	ticks := math.Ceil((peak - 1) / tick)
	y := func(imbalance float64) float64 {
		return height - bottom - (imbalance-1)/(ticks*tick)*(height-top-bottom)
	}
	pitch := float64(width-left-right) / float64(r.Layers)

	add(`<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" width="%[1]d" height="%[2]d" font-family="system-ui, sans-serif" font-size="13" fill="%s">`, width, height, quietColor)
	add(`<rect width="100%%" height="100%%" fill="#fff"/>`)
	add(`<text x="%d" y="28" font-size="17" font-weight="600" fill="%s">The busiest rank's load over the mean</text>`, left, inkColor)
	add(`<text x="%d" y="48">%s of %d experts and %d replicas on %d ranks. 1 is even.</text>`, left, cli.Count(r.Layers, "layer"), r.Experts, r.Replicas, r.Ranks)
	add(`<circle cx="%d" cy="68" r="4" fill="#fff" stroke="%s" stroke-width="2"/><text x="%d" y="72">Before, %s: up to %.3f</text>`, left+5, beforeColor, left+16, r.beforeName(), r.before())
	add(`<circle cx="%d" cy="68" r="4" fill="%s"/><text x="%d" y="72">After: up to %.3f</text>`, left+405, afterColor, left+416, r.RankImbalance)
	for i := range int(ticks) + 1 {
		value := 1 + float64(i)*tick
		add(`<path d="M%d %.1fH%d" stroke="#dde1e8"/><text x="%d" y="%.1f" text-anchor="end">%.4g</text>`, left, y(value), width-right, left-8, y(value)+4, value)
	}
	labelEvery, radius := int(roundStep(max(32/pitch, 1))), min(max(pitch/3, 1), 4)
	for i, l := range r.ByLayer {
		x := left + (float64(i)+0.5)*pitch
		if i%labelEvery == 0 {
			add(`<text x="%.1f" y="%d" text-anchor="middle">%d</text>`, x, height-bottom+22, l.Layer)
		}
		if l.idle {
			continue
		}
		add(`<g><title>Layer %d: %.3f before, %.3f after</title><path d="M%.1f %.1fV%.1f" stroke="#aab2c0"/>`, l.Layer, l.before(), l.RankImbalance, x, y(l.before()), y(l.RankImbalance))
		add(`<circle cx="%.1f" cy="%.1f" r="%.1f" fill="#fff" stroke="%s" stroke-width="2"/>`, x, y(l.before()), radius, beforeColor)
		add(`<circle cx="%.1f" cy="%.1f" r="%.1f" fill="%s"/></g>`, x, y(l.RankImbalance), radius, afterColor)
	}
	add(`<text x="%d" y="%d" text-anchor="middle">Layer</text></svg>`, (left+width-right)/2, height-10)
	return svg
}

// roundStep returns the least of 1, 2 or 5 times a power of ten that is not below a value.
func roundStep(least float64) float64 {
	unit := math.Pow(10, math.Floor(math.Log10(least)))
	for _, factor := range []float64{1, 2, 5} {
		if factor*unit >= least {
			return factor * unit
		}
	}
	return 10 * unit
}

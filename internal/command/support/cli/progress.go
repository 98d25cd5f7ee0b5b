package cli

import (
	"fmt"
	"io"
	"os"
	"sync/atomic"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"
)

// Meter tells the user how far a long run has come. Timed code only adds to a
// counter; a goroutine does the printing.
type Meter struct {
	phase       atomic.Pointer[string]
	done, total atomic.Int64
	prefix      string
}

// Begin starts a phase.
func (p *Meter) Begin(phase string) {
	p.phase.Store(new(p.prefix + phase))
	p.Expect(1)
}

// Within names the part of the run that later phases belong to.
func (p *Meter) Within(part string) { p.prefix = part + ": " }

// Expect gives the phase that many steps, of which none is done.
func (p *Meter) Expect(steps int) {
	p.done.Store(0)
	p.total.Store(int64(max(steps, 1)))
}

// Step counts one step as done.
func (p *Meter) Step() { p.done.Add(1) }

// How often a terminal's bar is drawn, and how often a log gets a line.
const (
	barInterval  = 500 * time.Millisecond
	lineInterval = 5 * time.Second
)

// Show prints to w until stop is called. A terminal gets a bar, which is then
// cleared, and anything else gets a line now and then. Begin must come first.
func (p *Meter) Show(w io.Writer) (stop func()) { return p.show(w, lineInterval) }

func (p *Meter) show(w io.Writer, interval time.Duration) (stop func()) {
	var bar *progressbar.ProgressBar
	if file, ok := w.(*os.File); ok && term.IsTerminal(int(file.Fd())) {
		interval = barInterval
		bar = progressbar.NewOptions(100, progressbar.OptionSetWriter(w), progressbar.OptionSetWidth(30),
			progressbar.OptionSetPredictTime(false), progressbar.OptionSetElapsedTime(false))
	}
	ticker, start := time.NewTicker(interval), time.Now()
	quit, ended := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(ended)
		for {
			select {
			case <-quit:
				return
			case <-ticker.C:
			}
			// The bar takes 100% for the end of the whole run.
			phase, percent := *p.phase.Load(), min(100*p.done.Load()/p.total.Load(), 99)
			if bar == nil {
				fmt.Fprintf(w, "shunter: %.0f s: %s, %d%%\n", time.Since(start).Seconds(), phase, percent)
				continue
			}
			bar.Describe(fmt.Sprintf("%-26s", phase))
			_ = bar.Set64(percent)
		}
	}()
	return func() {
		ticker.Stop()
		close(quit)
		<-ended
		if bar != nil {
			_ = bar.Clear()
		}
	}
}

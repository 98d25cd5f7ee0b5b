package bench

import (
	"fmt"
	"io"
	"os"
	"sync/atomic"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"
)

// progress tells the user how far a long run has come. Timed code only adds to a
// counter; a goroutine does the printing.
type progress struct {
	phase       atomic.Pointer[string]
	done, total atomic.Int64
}

func (p *progress) begin(phase string) {
	p.phase.Store(&phase)
	p.expect(1)
}

func (p *progress) expect(steps int) {
	p.done.Store(0)
	p.total.Store(int64(max(steps, 1)))
}

func (p *progress) step() { p.done.Add(1) }

// How often a terminal's bar is drawn, and how often a log gets a line.
const (
	barInterval  = 500 * time.Millisecond
	lineInterval = 5 * time.Second
)

// show prints to w until stop is called. A terminal gets a bar, which is then
// cleared, and anything else gets a line per interval.
func (p *progress) show(w io.Writer, interval time.Duration) (stop func()) {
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

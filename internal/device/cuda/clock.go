package cuda

import (
	"sync/atomic"
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/clock"
)

// clockPeriod is how often the control block's clock advances, and so how late a kernel's wait may expire.
const clockPeriod = 200 * time.Millisecond

// publishClock shows the process's running time on a control block, until stop is called. A kernel
// goes on spinning while its process is stopped, so its own timer cannot tell a pause.
func publishClock(control *layout.ControlBlock) (stop func()) {
	quit, done := make(chan struct{}), make(chan struct{})
	publish := func() { atomic.StoreUint32(&control.ClockMs, uint32(time.Duration(clock.Now()).Milliseconds())) }
	publish()
	go func() {
		defer close(done)
		timer := time.NewTimer(clock.UntilTick(clockPeriod))
		defer timer.Stop()
		for {
			select {
			case <-timer.C:
				publish()
				timer.Reset(clock.UntilTick(clockPeriod))
			case <-quit:
				return
			}
		}
	}()
	return func() {
		close(quit)
		<-done
	}
}

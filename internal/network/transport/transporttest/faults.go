package transporttest

import (
	"time"

	"github.com/shunter-ep/shunter/internal/network/transport/faulty"
)

// LosslessFaults returns faults of every kind that a correct caller must survive.
func LosslessFaults() faulty.Faults {
	return faulty.Faults{
		Delay: 500 * time.Microsecond, Reorder: 300 * time.Microsecond,
		StallChance: 0.01, Stall: 10 * time.Millisecond,
		SentDelay: 300 * time.Microsecond, RepeatChance: 0.05,
	}
}

package launch

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/pflag"

	"github.com/shunter-ep/shunter/internal/engine"
)

// RegisterTrace adds the flag for Trace to a command.
func (f *Flags) RegisterTrace(set *pflag.FlagSet) {
	set.StringVar(&f.Trace, "trace", "", "write each rank's latest rounds into this `directory`, for shunter report")
}

// traceDirectory makes the directory now, so that a bad one costs no run.
func (f *Flags) traceDirectory() (string, error) {
	if f.Trace == "" {
		return "", nil
	}
	if err := os.MkdirAll(f.Trace, 0o777); err != nil {
		return "", fmt.Errorf("--trace: %w", err)
	}
	return filepath.Abs(f.Trace)
}

func (f *Flags) writeTraces(groups []*engine.Group) error {
	if f.Trace == "" {
		return nil
	}
	return Each(len(groups), func(i int) error {
		// A rank that has been closed on purpose has nothing left to write.
		if _, err := groups[i].WriteTrace(f.Trace); !errors.Is(err, engine.ErrClosed) {
			return err
		}
		return nil
	})
}

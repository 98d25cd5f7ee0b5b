package spawn

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/shunter-ep/shunter/internal/engine"
)

// traceDirectory makes the directory and tries it now, so that a bad one costs no run.
func (f *Flags) traceDirectory() (string, error) {
	if f.Trace == "" {
		return "", nil
	}
	if err := os.MkdirAll(f.Trace, 0o777); err != nil {
		return "", fmt.Errorf("--trace: %w", err)
	}
	probe, err := os.CreateTemp(f.Trace, "probe")
	if err == nil {
		err = errors.Join(probe.Close(), os.Remove(probe.Name()))
	}
	if err != nil {
		return "", fmt.Errorf("--trace: cannot write into %s: %w", f.Trace, err)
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

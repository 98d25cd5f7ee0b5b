package main

import (
	"errors"
	"maps"
	"path/filepath"
	"slices"

	"github.com/shunter-ep/shunter/internal/engine"
)

// writeTraces writes the trace of every open group, and returns the names of the files.
func writeTraces(dir string) (names []string, err error) {
	all := groups.Load()
	if all == nil {
		return nil, nil
	}
	for _, number := range slices.Sorted(maps.Keys(*all)) {
		switch path, failure := (*all)[number].WriteTrace(dir); {
		case failure == nil:
			names = append(names, filepath.Base(path))
		case !errors.Is(failure, engine.ErrClosed):
			err = errors.Join(err, failure)
		}
	}
	return names, err
}

package main

import (
	"errors"

	"github.com/shunter-ep/shunter/internal/device/cuda"
	"github.com/shunter-ep/shunter/internal/engine"
)

// pace answers the requests by which a benchmark in Python times one rank against a link, as
// shunter bench --link-rate does. "pace" mirrors the rank and clears its slots, and "rewind" begins its turn.
func pace(r *request) error {
	g := findGroup(r.Number)
	if g == nil {
		return engine.ErrClosed
	}
	gpu, ok := g.Device().(*cuda.Device)
	switch {
	case !ok:
		return errors.New("only a GPU's link can be paced")
	case r.Verb == "rewind":
		_, err := gpu.Rewind()
		return err
	case r.LinkRate <= 0:
		return errors.New("a paced link needs a rate")
	}
	gpu.AssumeLink(r.LinkRate)
	gpu.Pace(r.LinkRate)
	return gpu.Mirror(nil)
}

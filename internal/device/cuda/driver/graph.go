package driver

import "errors"

// A CaptureMode says what a capture forbids. Under CaptureThreadLocal the same
// thread must end the capture, so one Enter must span it, and until then that
// thread may not allocate, free or query. CaptureRelaxed has neither rule.
type CaptureMode uint32

// A Graph is the work that a capture recorded.
type Graph uintptr

// A GraphExec is a graph that is ready to launch.
type GraphExec uintptr

// CaptureInfo reports whether work queued on s goes into a graph, and the
// capture's number, which is unique in the process. A capture that an error has
// spoiled still counts until it is ended, but its number may be 0.
func (c *Context) CaptureInfo(s Stream) (capturing bool, id uint64, err error) {
	err = c.call(cuStreamGetCaptureInfo, uintptr(s), c.result(0), c.result(1), 0, 0, 0)
	if err != nil || c.out[0] == captureNone {
		return false, 0, err
	}
	return true, c.out[1], nil
}

// BeginCapture makes s record its work instead of running it. Other streams
// join by waiting for its events, and must be waited for before the end.
func (c *Context) BeginCapture(s Stream, mode CaptureMode) error {
	return c.call(cuStreamBeginCapture, uintptr(s), uintptr(mode))
}

// EndCapture ends the capture that began on s, even one that has failed.
func (c *Context) EndCapture(s Stream) (Graph, error) {
	err := c.call(cuStreamEndCapture, uintptr(s), c.result(0))
	return Graph(c.out[0]), err
}

// Instantiate prepares a graph for launches. The result does not depend on g.
func (c *Context) Instantiate(g Graph) (GraphExec, error) {
	err := c.call(cuGraphInstantiateWithFlags, c.result(0), uintptr(g), 0)
	return GraphExec(c.out[0]), err
}

// GraphLaunch queues one replay.
func (c *Context) GraphLaunch(g GraphExec, s Stream) error {
	return c.call(cuGraphLaunch, uintptr(g), uintptr(s))
}

// DestroyGraph frees a graph.
func (c *Context) DestroyGraph(g Graph) error { return c.call(cuGraphDestroy, uintptr(g)) }

// DestroyGraphExec frees g once its queued replays have ended.
func (c *Context) DestroyGraphExec(g GraphExec) error { return c.call(cuGraphExecDestroy, uintptr(g)) }

// BesideCaptures calls f, whose queries and copies on streams that capture nothing
// then spoil no capture of this or another thread.
func (c *Context) BesideCaptures(f func() error) error {
	c.out[0] = uint64(CaptureRelaxed)
	if err := c.call(cuThreadExchangeCaptureMode, address(&c.out[0])); err != nil {
		return err
	}
	previous := c.out[0]
	err := f()
	c.out[0] = previous
	return errors.Join(err, c.call(cuThreadExchangeCaptureMode, address(&c.out[0])))
}

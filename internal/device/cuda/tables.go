package cuda

import (
	"cmp"
	"context"
	"slices"

	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// Start implements device.Device. The tables keep their addresses from one start
// to the next, since graphs hold those.
func (d *Device) Start(g *layout.Group, first layout.Round, rung func()) (err error) {
	d.rung = rung
	view := &d.params.Group
	place := func(at mem.Addr) int64 {
		a := mem.Arena{Base: at}
		view.Peers, view.Members = mem.Take[layout.Peer](&a, int(g.Ranks)), mem.Take[int32](&a, int(g.NodeSize))
		view.Links, view.Windows = mem.Take[layout.Link](&a, int(g.LinkRoom)), mem.Take[layout.Window](&a, int(g.NodeSize))
		view.State = mem.Take[layout.State](&a, 1)
		// In the page of the State, a stamp needs no translation of its own.
		view.Recorder = mem.Take[layout.Recorder](&a, 1)
		return a.Used
	}
	*view = *g
	var state layout.State
	if d.tables.Bytes == 0 {
		if d.tables, err = d.allocZeroed(place(0)); err == nil {
			place(d.tables.Addr)
			d.recorder = mem.Addr(view.Recorder)
		}
	} else {
		place(d.tables.Addr)
		state, err = d.state()
	}
	if err != nil {
		return err
	}
	state.Next, state.Broken, state.ActiveMask = first, 0, g.ControlBlock.At(0).ActiveMask
	state.LinkCount, state.ChannelCount = g.LinkCount, g.ChannelCount
	// Steps that failed may have left counts behind.
	state.Arriving = layout.Arriving{}
	for i := range state.CallStates {
		state.CallStates[i].Finished, state.CallStates[i].Changed = 0, 0
	}
	state.Writers, state.Early, state.Relays = [layout.Slots]layout.Writer{}, layout.Early{}, [layout.RelayBuffers]layout.Relay{}
	err = cmp.Or(
		upload(d, view.Peers, g.Peers.Slice(int(g.Ranks))),
		upload(d, view.Members, g.Members.Slice(int(g.NodeSize))),
		upload(d, view.Links, g.Links.Slice(int(g.LinkCount))),
		upload(d, view.State, []layout.State{state}),
	)
	if d.control = g.ControlBlock.At(0); err != nil {
		return err
	}
	d.stopClock = publishClock(d.control)
	if g.Gated != 0 {
		d.hostWaiter = startHostWaiter(g)
	}
	if g.Nodes == 1 {
		return nil
	}
	return d.relayer.start(d)
}

// state returns the rank's words as the steps that have ended left them.
func (d *Device) state() (layout.State, error) {
	state, err := download(d, d.params.Group.State, 1)
	return state[0], err
}

// download returns a copy of n values in the device's memory.
func download[T any](d *Device, from mem.Ptr[T], n int) ([]T, error) {
	values := make([]T, n)
	return values, mem.Pinned(values, func(host mem.Addr) error { return d.Copy(host, mem.Addr(from), int64(n)*mem.SizeOf[T]()) })
}

// PeerBytes implements device.Device.
func (d *Device) PeerBytes() (int64, error) {
	state, err := d.state()
	return state.Moved(), err
}

// Stop implements device.Device.
func (d *Device) Stop(ctx context.Context) {
	if d.control == nil {
		return
	}
	// A GPU that has failed runs nothing more, which is all that matters here.
	if d.steps.Enter() == nil {
		_ = d.order.eager.mark(d.steps)
		_ = d.await(ctx, func() (bool, error) { return d.steps.EventQuery(d.order.eager.event) })
		d.steps.Leave()
	}
	_ = d.Sync(ctx, d.Stream())
	d.relayer.stop(ctx)
	d.abort()
	d.hostWaiter.stop()
	if d.stopClock != nil {
		d.stopClock()
	}
	d.hostWaiter, d.stopClock = nil, nil
}

// Detach implements device.Device. Kernels look at mailboxes and packets before they
// learn that the group is broken, so every rank must look lost too.
func (d *Device) Detach() (layout.Round, error) {
	state, err := d.state()
	if err != nil {
		return 0, err
	}
	view := &d.params.Group
	state.Broken, state.LinkCount = 1, 0
	bin := mem.PtrTo(d.control.Bin[:])
	peers := slices.Repeat([]layout.Peer{{Mailbox: bin, Post: bin, Channel: -1}}, int(view.Ranks))
	return state.Next, cmp.Or(upload(d, view.State, []layout.State{state}), upload(d, view.Peers, peers))
}

package cuda

import (
	"context"
	"errors"
	"time"

	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

const (
	// sampleBytes is what each SM reads in one sample of the link's rate, about.
	sampleBytes = 512 << 10
	// samples is the number of which the fastest counts.
	samples = 3
)

// MeasureLink finds the rate at which the rank can read the slots of its peers, by which calls
// choose their SMs. It follows Start. All ranks should call it at about the same time.
func (d *Device) MeasureLink(ctx context.Context) (err error) {
	params, c := layout.Params{Group: d.params.Group}, d.steps
	g := &params.Group
	peers, err := download(d, g.Peers, int(g.Ranks))
	var others int64
	for rank, peer := range peers {
		if peer.Node == g.Node && peer.Slots != 0 && rank != int(g.Rank) {
			others++
		}
	}
	if err != nil || others == 0 {
		return err
	}
	pieces := min(int64(d.share.sms)*sampleBytes/others, layout.Slots*g.SlotBytes) / layout.PlainPieceBytes
	params.Tiling.Pieces = int32(pieces)
	if err := c.Enter(); err != nil {
		return err
	}
	defer c.Leave()
	var marks [samples + 1]driver.Event
	for i := range marks {
		if marks[i], err = c.NewTimingEvent(); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, c.DestroyEvent(marks[i])) }()
		k := d.kernels.measureLink
		if err := errors.Join(c.Launch(k.function, d.share.sms, k.warps*lanes, 0, d.stream, mem.BytesOf(&params)), c.EventRecord(marks[i], d.stream)); err != nil {
			return err
		}
	}
	err = d.await(ctx, func() (bool, error) { return c.StreamQuery(d.stream) })
	d.share.linkRate = 0
	for i := 0; i < samples && err == nil; i++ {
		var took time.Duration
		took, err = c.Elapsed(marks[i], marks[i+1])
		d.share.linkRate = max(d.share.linkRate, float64(pieces*others*layout.PlainPieceBytes)/max(took, time.Microsecond).Seconds())
	}
	return err
}

// AssumeLink has calls choose their SMs for a link of that many bytes a second.
func (d *Device) AssumeLink(rate float64) { d.share.linkRate = rate }

// LinkRate returns the bytes a second that have been measured or assumed, or 0.
func (d *Device) LinkRate() float64 { return d.share.linkRate }

package bench

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shunter-ep/shunter/internal/command/support/spawn"
	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/protocol/model"
	"github.com/shunter-ep/shunter/internal/protocol/placement"
	"github.com/shunter-ep/shunter/internal/protocol/plan"
)

// seed gives every run the same data.
const seed = 1

// The tokens of a run that does not set them.
const (
	gpuTokens      = 4096
	cpuTokensInAll = 8192
	decodeTokens   = 128
)

// job is what every rank is to do. Its fields are exported for package gob.
type job struct {
	// Nodes has the node of each rank.
	Nodes []int
	// Tokens is the most that a rank has, or -1 until it is settled.
	Tokens, Hidden, TopK, Experts, TopKGroups int
	Decode, ByExpert, LateWeights, Shared     bool
	// Dtype is a key of casts.
	Dtype string
	// SignalSMs, if not 0, asks for the times of a combine with input signals on that many SMs.
	SignalSMs int
	// Cap is 0 unless it was given.
	Cap int
	// Overlap has the calls say that other kernels run beside them.
	Overlap bool
	// LinkRate is the bytes a second of a paced link, or 0. With PCIe the link is real.
	LinkRate float64
	PCIe     bool
	// NICRate is the bytes a second of a paced NIC, or 0.
	NICRate    float64
	NICLatency time.Duration
	// SingleRounding is the group's setting.
	SingleRounding bool
	// Iters is 0 if the calls' speed is to decide.
	Iters int
	// File holds the ids of a routing file.
	File []int64
	// Odds, if not nil, has each expert's chance of being among a token's, from the loads
	// of a Layer. That is -1 if none is chosen.
	Odds  []float64
	Layer int
	// Table is nil for the default placement.
	Table *placement.Table
	// MostHeap is the largest heap that a Sweep may try.
	Sweep    bool
	MostHeap int64

	// nic is set once a rank with a paced NIC has joined.
	nic *pacedNIC
}

// job checks the flags that do not depend on the machine.
func (o *options) job(ranks int) (j *job, err error) {
	switch {
	case o.layout == "rank" && o.mode == "decode":
		return nil, errors.New("decode is always by expert; leave out --layout rank")
	case o.layout == "rank" && o.lateWeights:
		return nil, errors.New("a row by rank stands for several choices, so a combine cannot weight it; --late-weights needs --layout expert")
	case o.signals > 0 && (o.mode != "decode" || !o.lateWeights || o.shared || o.linkRate == ""):
		return nil, errors.New("--signals needs --mode decode, --late-weights and --link-rate, and no --shared")
	case o.sweep && o.Trace != "":
		return nil, errors.New("a sweep makes many groups, so it has no one trace; leave out --trace or --sweep")
	case o.routing != "" && (o.hasTokens || o.topKGroups != 0):
		return nil, errors.New("--routing sets the tokens and their experts; leave out --tokens and --topk-groups")
	case o.loads != nil && (o.routing != "" || o.topKGroups != 0):
		return nil, errors.New("--loads sets the tokens' experts; leave out --routing and --topk-groups")
	case o.layer >= 0 && o.loads == nil && o.placement == "":
		return nil, errors.New("--layer chooses a layer of --loads or --placement; give one of them")
	}
	j = &job{
		Tokens: -1, Hidden: o.hidden, TopK: o.topK, Experts: o.experts, TopKGroups: o.topKGroups, Iters: o.iters, Layer: o.layer,
		Decode: o.mode == "decode", ByExpert: o.layout == "expert" || o.mode == "decode" || o.lateWeights,
		Dtype: cmp.Or(o.dtype, "bf16"), SignalSMs: o.signals, LateWeights: o.lateWeights, Shared: o.shared, Sweep: o.sweep, Cap: o.cap, Overlap: o.overlap,
	}
	if err := cmp.Or(j.readLink(o.linkRate), j.readNIC(o)); err != nil {
		return nil, err
	}
	if o.hasTokens {
		j.Tokens = o.tokens
	}
	shape := model.All[0]
	if o.model != "" {
		shape = model.All[slices.Index(modelNames(), o.model)]
		j.Experts = cmp.Or(j.Experts, shape.Experts)
	}
	j.Hidden = cmp.Or(j.Hidden, shape.Hidden)
	if o.loads != nil {
		if err := j.drawFromLoads(o, shape.TopK); err != nil {
			return nil, err
		}
	}
	if o.placement != "" {
		if err := j.readTable(o.placement, ranks); err != nil {
			return nil, err
		}
		shape.Experts = j.Table.Experts
	}
	if o.routing != "" {
		return j, nil
	}
	j.Experts = cmp.Or(j.Experts, shape.Experts)
	j.TopK = cmp.Or(j.TopK, min(shape.TopK, j.Experts))
	if j.TopK > j.Experts {
		return nil, fmt.Errorf("--topk is %d, but there are only %d experts", j.TopK, j.Experts)
	}
	return j, nil
}

// settle completes the job for a site, or refuses it.
func (j *job) settle(site *spawn.Site) error {
	ranks, chosen := len(j.Nodes), j.Tokens >= 0 || j.File != nil
	switch {
	case j.File != nil:
		j.Tokens = (len(j.File)/j.TopK + ranks - 1) / ranks
	case chosen:
	case j.Cap > 0:
		j.Tokens, chosen = j.Cap, true
	case j.Decode:
		j.Tokens = decodeTokens
	case site.Device == device.CUDA:
		j.Tokens = gpuTokens
	default:
		j.Tokens = max(cpuTokensInAll/ranks, 1)
	}
	shape := j.shape(j.Tokens)
	if err := shape.Check(ranks); err != nil {
		return fmt.Errorf("cannot plan for a rank: %w", err)
	}
	if _, fewest := j.nodeExperts(); j.grouped() && fewest*j.TopKGroups < j.TopK {
		return fmt.Errorf("--topk-groups is %d and a node has as few as %d experts, which is too few for top-%d", j.TopKGroups, fewest, j.TopK)
	}
	err := j.fits(site)
	// Under a launcher, ranks that each made their own choice might differ.
	for err != nil && !chosen && !site.Launched && j.Tokens > 1 {
		j.Tokens /= 2
		err = j.fits(site)
	}
	return err
}

func (j *job) nodes() int { return slices.Max(j.Nodes) + 1 }

func (j *job) grouped() bool { return j.TopKGroups > 0 && j.TopKGroups < j.nodes() }

// shape returns the plan of a rank that has that many tokens.
func (j *job) shape(tokens int) plan.Shape {
	s := plan.Shape{Tokens: tokens, TopK: j.TopK, Experts: j.seats(), ByExpert: j.ByExpert}
	s.Tree = plan.Tree{Ranks: !j.LateWeights, Nodes: j.nodes() > 1 && !j.forwards()}
	if j.capped() {
		s.Capacity, s.Cap = true, cmp.Or(j.Cap, max(j.Tokens, 1))
	}
	if j.Decode {
		s.ExpertStride = len(j.Nodes) * s.Cap
	}
	return s
}

// forwards reports whether a row for each choice crosses the network.
func (j *job) forwards() bool { return j.LateWeights && j.SingleRounding }

// capped reports whether the plans have a cap, so that every dispatch routes.
func (j *job) capped() bool { return j.Decode || j.Cap > 0 }

// spareRoom is how many times its rows a bulk plan with a cap has room for. The worst case
// would not fit on a GPU that all ranks share.
const spareRoom = 2

// casts has the format of each value of --dtype. A decode casts to it, and a bulk call is given such rows.
var casts = map[string]layout.Cast{"bf16": layout.CastNone, "fp8": layout.CastPlain, "mxfp8": layout.CastMXFP8, "nvfp4": layout.CastNVFP4}

// sentBytes returns the size of a dispatched row, and its number of scales.
func (j *job) sentBytes() (row, scales int) {
	if cast := casts[j.Dtype]; cast != layout.CastNone {
		return layout.Formats[cast].RowBytes(j.Hidden), layout.Formats[cast].ScaleWords(j.Hidden)
	}
	return 2 * j.Hidden, 0
}

// inputBytes is sentBytes before the cast, if there is one.
func (j *job) inputBytes() (row, scales int) {
	if j.Decode {
		return 2 * j.Hidden, 0
	}
	return j.sentBytes()
}

// Package shunter moves the tokens of a mixture-of-experts layer to the ranks that
// hold their experts (dispatch), and sums the experts' outputs back (combine). It
// runs on NVIDIA GPUs and on CPUs, within a node and across nodes, and needs neither
// cgo nor a CUDA toolkit.
//
// # A layer
//
// Each rank joins the group once, with [Join] in a process of its own or with
// [JoinLocal] for goroutines. For each layer, all ranks then make the same calls:
//
//	plan, err := g.Plan(ctx, shunter.PlanArgs{
//		Tokens: tokens, TopK: 8, Experts: 256, IDs: ids, Layout: shunter.ByExpert,
//	})
//	// Allocate plan.Rows() rows, and a float32 for each.
//	err = g.Dispatch(ctx, plan, shunter.DispatchArgs{
//		In: x, RowBytes: 2 * hidden, Weights: weights, Out: rows, OutWeights: rowWeights,
//	})
//	// Run each expert on its plan.ExpertCounts() rows.
//	err = g.Combine(ctx, plan, shunter.CombineArgs{
//		In: rows, RowWeights: rowWeights, Hidden: hidden, Out: y,
//	})
//	err = plan.Free(ctx)
//
// A plan can be used again, as a backward pass does. Dispatch and Combine allocate
// nothing.
//
// # Memory
//
// Every array is a [Buffer] on the group's device. [Group.Alloc] works on either
// device, with [Read] and [Write] to copy. [FromSlice] names a Go slice for the CPU,
// and [FromDevicePointer] names the caller's own GPU memory. A buffer that is too
// small, freed or on the wrong device is refused.
//
// # Decode
//
// A plan with a Cap is made once, for the most tokens that a rank may have. Each
// dispatch then brings its own IDs, and leaves the experts' counts on the device.
// Given a [Stream], such calls only queue work, and a CUDA graph can capture them.
// [Group.StartDispatch] and [Group.StartCombine] leave the wait for other ranks to
// [Pending.Finish], so that the caller can compute meanwhile.
//
// # Placement
//
// A [Placement] puts each expert on one or more ranks, and [PlanPlacement] makes one
// from measured load. A [Placer] turns ids into the seats that a plan then routes.
//
// # Failures
//
// Every call ends in bounded time. If one rank's arguments are bad, or the ranks
// disagree, all get an [*Error] that wraps [ErrRefused], and the group stays usable.
// If a rank dies or misses the deadline, or the context ends during a wait, the error
// wraps [ErrBroken]. The ranks pool what they know, so all get the same error, which
// names the [Cause] and the ranks or the link at fault. [Group.Recover] then makes the
// group work again, with all its ranks or without the lost ones.
package shunter

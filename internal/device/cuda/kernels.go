package cuda

import (
	_ "embed" // The kernels are embedded as PTX.
	"errors"
	"fmt"
	"slices"

	"github.com/shunter-ep/shunter/internal/device/cuda/driver"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

//go:generate nvcc -std=c++17 -ptx -arch=compute_80 -o kernels/ampere.ptx kernels/all.cu
//go:generate nvcc -std=c++17 -ptx -arch=compute_90 -o kernels/hopper.ptx kernels/all.cu
//go:generate nvcc -std=c++17 -ptx -arch=compute_90 -o kernels/one_node.ptx kernels/one_node.cu
//go:generate nvcc -std=c++17 -ptx -arch=compute_90 -o kernels/simple.ptx kernels/simple.cu

var (
	//go:embed kernels/ampere.ptx
	amperePTX string
	//go:embed kernels/hopper.ptx
	hopperPTX string
	//go:embed kernels/one_node.ptx
	oneNodePTX string
	//go:embed kernels/simple.ptx
	simplePTX string
)

// The code paths.
const (
	hopper = "hopper"
	ampere = "ampere"
)

const (
	lanes = 32
	// staticSharedBytes bounds what any kernel declares for itself.
	staticSharedBytes = 26 << 10
	// packSharedBytes is what a pack that routes may have without asking.
	packSharedBytes   = 47 << 10
	copySharedBytes   = layout.CopyWarps * layout.BulkPieceBytes
	sumSharedBytes    = layout.SumWarps * layout.SumRingBytes
	nestedSharedBytes = layout.NestedSumWarps * layout.NestedSumRingBytes
)

// choosePath returns the code path to use on a GPU, given the one asked for.
func choosePath(p *driver.Properties, asked string) (string, error) {
	// Some later GPUs have bulk copies, but too little shared memory for these.
	bulk := p.Major >= 9 && p.SharedBytes >= staticSharedBytes+max(copySharedBytes, sumSharedBytes, nestedSharedBytes)
	switch {
	case p.Major < 8:
		return "", fmt.Errorf("%s has compute capability %d.%d, but 8.0 or later is needed; set SHUNTER_DEVICE=cpu to run without it", p.Name, p.Major, p.Minor)
	case asked == hopper && !bulk:
		return "", fmt.Errorf("%s cannot run the hopper kernels; unset SHUNTER_KERNELS", p.Name)
	case asked != "":
		return asked, nil
	case bulk:
		return hopper, nil
	}
	return ampere, nil
}

// kernel is a function with the shape of its blocks.
type kernel struct {
	// oneNode and simple, if it has them, are its builds for the steps of those names in layout.Params.
	function, oneNode, simple driver.Function
	warps                     int
	// sharedBytes is the dynamic shared memory that every launch needs.
	sharedBytes int
}

// usualKernels are those that one_node.cu and simple.cu build.
var usualKernels = []string{
	"route_and_pack", "wait", "deliver_bulk", "return_copies_bulk", "return_sums_bulk", "sum", "sum_nested", "sum_bulk", "sum_grouped_bulk",
}

// mover is a kernel that moves rows, with its twin that uses bulk copies.
type mover struct{ plain, bulk kernel }

// summers are the fan-ins for some types of row.
type summers struct{ returnSums, relay, sumNested mover }

// kernels is one code path, loaded on one GPU. All ranks of a process share it.
type kernels struct {
	key string
	// oneNode and simple are 0 unless bulk is set.
	module, oneNode, simple driver.Module
	bulk                    bool
	// routeBytes is the dynamic shared memory that routing may use.
	routeBytes int

	route, routeJoin, routeAndPack, packCast, packCastFP4, signal, arm, wait, dispatchLayout kernel
	pack, deliver, returnCopies, returnFinished, sum, sumGrouped                             mover
	// sum serves BF16 without brackets, and sumGrouped with one level of them. The other fan-ins come for BF16, and for FP16 and FP32.
	bf16, ieee summers

	place, readMap, writeMap, claim, sumAddends, measureLink, relayDeferred kernel
}

var modules registry[*kernels]

// loadKernels loads every kernel now: doing so later could wait for a running one.
func loadKernels(c *driver.Context, p *driver.Properties, path string) (*kernels, error) {
	key := fmt.Sprint(c.Device(), " ", path)
	return modules.acquire(key, func() (*kernels, error) {
		k := &kernels{key: key, bulk: path == hopper, routeBytes: p.SharedBytes - 1<<10}
		ptx := amperePTX
		if k.bulk {
			ptx = hopperPTX
		}
		var err error
		if k.module, err = c.LoadModule(ptx); err != nil {
			return nil, err
		}
		if k.bulk {
			if k.oneNode, err = c.LoadModule(oneNodePTX); err == nil {
				k.simple, err = c.LoadModule(simplePTX)
			}
		}
		if err == nil {
			err = k.find(c)
		}
		if err != nil {
			return nil, errors.Join(err, k.unload(c))
		}
		return k, nil
	})
}

func (k *kernels) find(c *driver.Context) (err error) {
	function := func(module driver.Module, name string, mostBytes int) (f driver.Function) {
		if err == nil {
			f, err = c.Function(module, name)
		}
		if err == nil && mostBytes > 0 {
			err = c.SetMaxDynamicShared(f, mostBytes)
		}
		return f
	}
	find := func(name string, warps, sharedBytes, mostBytes int) kernel {
		found := kernel{function: function(k.module, "shunter_"+name, mostBytes), warps: warps, sharedBytes: sharedBytes}
		if k.bulk && slices.Contains(usualKernels, name) {
			found.oneNode = function(k.oneNode, "shunter_one_node_"+name, mostBytes)
			found.simple = function(k.simple, "shunter_simple_"+name, mostBytes)
		}
		return found
	}
	k.route, k.routeJoin = find("route", layout.RouteWarps, 0, k.routeBytes), find("route_join", layout.RouteWarps, 0, k.routeBytes)
	k.routeAndPack, k.packCast = find("route_and_pack", layout.RouteWarps, 0, 0), find("pack_cast", layout.RouteWarps, 0, 0)
	k.packCastFP4 = find("pack_cast_fp4", layout.RouteWarps, 0, 0)
	k.dispatchLayout = find("dispatch_layout", layout.RouteWarps, 0, k.routeBytes)
	k.sumAddends = find("sum_addends", layout.NestedSumWarps, 0, 0)
	k.relayDeferred = find("relay_deferred", layout.SumWarps, 0, 0)
	k.measureLink = find("measure_link", layout.PlainWarps, 0, 0)
	k.readMap, k.writeMap = find("read_map", layout.MapWarps, 0, 0), find("write_map", layout.MapWarps, 0, 0)
	k.place, k.claim = find("place", layout.PlaceWarps, 0, 0), find("claim", 1, 0, 0)
	k.signal, k.arm, k.wait = find("signal", 1, 0, 0), find("arm", 1, 0, 0), find("wait", layout.WaitWarps, 0, 0)
	for _, m := range []struct {
		mover                       *mover
		name                        string
		warps, bulkWarps, bulkBytes int
	}{
		{&k.pack, "pack", layout.PlainWarps, layout.CopyWarps, copySharedBytes},
		{&k.deliver, "deliver", layout.PlainWarps, layout.CopyWarps, copySharedBytes},
		{&k.returnCopies, "return_copies", layout.PlainWarps, layout.CopyWarps, copySharedBytes},
		{&k.returnFinished, "return_finished", layout.PlainWarps, layout.CopyWarps, copySharedBytes},
		{&k.sum, "sum", layout.PlainWarps, layout.SumWarps, sumSharedBytes},
		{&k.bf16.returnSums, "return_sums", layout.PlainWarps, layout.SumWarps, sumSharedBytes},
		{&k.bf16.relay, "relay", layout.PlainWarps, layout.SumWarps, sumSharedBytes},
		{&k.bf16.sumNested, "sum_nested", layout.NestedSumWarps, layout.NestedSumWarps, nestedSharedBytes},
		{&k.ieee.returnSums, "return_sums_ieee", layout.PlainWarps, layout.SumWarps, sumSharedBytes},
		{&k.ieee.relay, "relay_ieee", layout.PlainWarps, layout.SumWarps, sumSharedBytes},
		{&k.ieee.sumNested, "sum_nested_ieee", layout.NestedSumWarps, layout.NestedSumWarps, nestedSharedBytes},
	} {
		m.mover.plain = find(m.name, m.warps, 0, 0)
		if k.bulk {
			m.mover.bulk = find(m.name+"_bulk", m.bulkWarps, m.bulkBytes, m.bulkBytes)
		}
	}
	if k.sumGrouped = k.bf16.sumNested; k.bulk {
		k.sumGrouped.bulk = find("sum_grouped_bulk", layout.NestedSumWarps, nestedSharedBytes, nestedSharedBytes)
	}
	return err
}

func (k *kernels) release(c *driver.Context) error {
	if k == nil {
		return nil
	}
	return modules.release(k.key, func(*kernels) error { return k.unload(c) })
}

func (k *kernels) unload(c *driver.Context) (err error) {
	for _, module := range []driver.Module{k.module, k.oneNode, k.simple} {
		if module != 0 {
			err = errors.Join(err, c.UnloadModule(module))
		}
	}
	return err
}

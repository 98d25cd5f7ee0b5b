package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"unsafe"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/sys/limits"
	"github.com/shunter-ep/shunter/internal/sys/nofork"
)

// domain is an open device with a protection domain. It owns every object that is
// made through it.
type domain struct {
	lib         *library
	context, pd uintptr
	owned       []ownedObject
	// These say how memory is registered.
	strictOrdering, dataDirect bool
}

type ownedObject struct{ destroy, object uintptr }

func (d *domain) open(lib *library, name string) error {
	d.lib = lib
	list, err := lib.create(lib.getDeviceList, 0)
	if err != nil {
		return fmt.Errorf("listing the devices: %w", cmp.Or(limits.Probe(), fmt.Errorf("%w; load the kernel module ib_uverbs", err)))
	}
	defer call(lib.freeDeviceList, list)
	for entry := list; *at[uintptr](entry) != 0; entry += unsafe.Sizeof(entry) {
		if device := *at[uintptr](entry); text(call(lib.getDeviceName, device)) == name {
			// A child that kept this descriptor would keep a dead rank's queue pairs and pinned memory.
			nofork.Do(func() {
				if d.context, err = d.make("opening the device", lib.openDevice, lib.closeDevice, device); err == nil {
					nofork.Mark(int(at[ibvContext](d.context).commandFD), nil)
					nofork.Mark(int(at[ibvContext](d.context).asyncFD), nil)
				}
			})
			if err == nil {
				d.pd, err = d.make("making a protection domain", lib.allocPD, lib.deallocPD, d.context)
			}
			return err
		}
	}
	return errors.New("sysfs lists the device but libibverbs does not; install its provider (on Debian, ibverbs-providers)")
}

// make calls create, and has close call destroy on the result.
//
//go:uintptrescapes
func (d *domain) make(what string, create, destroy uintptr, args ...uintptr) (uintptr, error) {
	object, err := d.lib.create(create, args...)
	if err != nil {
		return 0, fmt.Errorf("%s: %w", what, advise(err))
	}
	d.owned = append(d.owned, ownedObject{destroy, object})
	return object, nil
}

// close destroys the objects, the newest first.
func (d *domain) close() error {
	var err error
	for _, o := range slices.Backward(d.owned) {
		err = errors.Join(err, status(call(o.destroy, o.object)))
	}
	d.owned = nil
	return err
}

// register makes r reachable at its own addresses. GPU memory goes by its dma-buf
// where it can, and otherwise by address, which the peermem module resolves.
func (d *domain) register(r transport.Region) (*ibvMR, error) {
	access := uintptr(accessLocalWrite | accessRemoteWrite)
	if !r.GPU {
		return d.registerByAddress(fmt.Sprintf("registering %d bytes", r.Bytes), r, access)
	}
	access |= accessRemoteRead // The flush reads it.
	if d.dataDirect && r.ExportForPCIe != nil {
		// The NIC can also reach the GPU through the CPU, which is slower.
		if mr, err := d.registerDataDirect(r, access); err == nil {
			return mr, nil
		}
	}
	dmabufErr := errors.New("no dma-buf was offered")
	if r.DmabufFD >= 0 && d.lib.regDmabufMR == 0 {
		dmabufErr = errors.New("libibverbs is too old for dma-buf")
	} else if r.DmabufFD >= 0 {
		mr, err := d.make("by dma-buf", d.lib.regDmabufMR, d.lib.deregMR,
			d.pd, 0, uintptr(r.Bytes), uintptr(r.Addr), uintptr(r.DmabufFD), access|d.ordering())
		if err == nil {
			return at[ibvMR](mr), nil
		}
		dmabufErr = err
	}
	mr, err := d.registerByAddress("by peermem", r, access)
	if err != nil {
		return nil, fmt.Errorf("registering %d bytes of GPU memory: %w; %w; load the kernel module nvidia-peermem, or use NVIDIA's open kernel driver", r.Bytes, dmabufErr, err)
	}
	return mr, nil
}

func (d *domain) ordering() uintptr {
	if d.strictOrdering {
		return 0
	}
	return accessRelaxedOrdering
}

// registerByAddress asks for relaxed PCIe ordering where the library knows it. A
// NIC without it ignores the request, and a completion still follows its data.
func (d *domain) registerByAddress(what string, r transport.Region, access uintptr) (*ibvMR, error) {
	addr, bytes := uintptr(r.Addr), uintptr(r.Bytes)
	if d.lib.regMRIova2 == 0 {
		mr, err := d.make(what, d.lib.regMR, d.lib.deregMR, d.pd, addr, bytes, access)
		return at[ibvMR](mr), err
	}
	mr, err := d.make(what, d.lib.regMRIova2, d.lib.deregMR, d.pd, addr, bytes, addr, access|d.ordering())
	return at[ibvMR](mr), err
}

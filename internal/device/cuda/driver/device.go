package driver

import (
	"errors"
	"fmt"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A Device is a GPU, numbered from 0 among those that the process can see.
type Device int32

// DeviceCount returns the number of GPUs that the process can see.
func DeviceCount() (int, error) {
	var count int32
	err := cuDeviceGetCount.call(uintptr(unsafe.Pointer(&count)))
	return int(count), err
}

// GetDevice returns the GPU with the given number.
func GetDevice(ordinal int) (Device, error) {
	count, err := DeviceCount()
	if err != nil {
		return 0, err
	}
	if ordinal < 0 || ordinal >= count {
		return 0, fmt.Errorf("there is no GPU %d: this process sees %d, numbered from 0; check CUDA_VISIBLE_DEVICES", ordinal, count)
	}
	var d Device
	err = cuDeviceGet.call(uintptr(unsafe.Pointer(&d)), uintptr(ordinal))
	return d, err
}

// Properties are the facts about a GPU that do not change.
type Properties struct {
	Name         string
	UUID         [16]byte // Under MIG this names the instance.
	PCIBusID     string   // As in sysfs, such as 0000:3b:00.0.
	Major, Minor int      // The compute capability.
	SMs          int
	SharedBytes  int // The most that a block can ask for, static and dynamic together.
	L2Bytes      int

	VMM     bool // MemCreate and its kin work.
	POSIXFD bool // So do MemExport and MemImport.
	RDMA    bool // MemCreate can make memory for GPUDirect RDMA.
	DMABuf  bool // DMABuf works.
	Pools   bool // MemAllocAsync works.
	Fabric  bool // The driver knows fabric handles. They may still need an IMEX channel.

	HostNUMA int // The NUMA node that is nearest, or 0 on a host without NUMA.
}

// Properties describes the GPU. It needs no context.
func (d Device) Properties() (Properties, error) {
	var name, bus [256]byte
	var uuid [16]byte
	err := errors.Join(
		cuDeviceGetName.call(uintptr(unsafe.Pointer(&name)), uintptr(len(name)), uintptr(d)),
		cuDeviceGetPCIBusID.call(uintptr(unsafe.Pointer(&bus)), uintptr(len(bus)), uintptr(d)),
		cuDeviceGetUUID.call(uintptr(unsafe.Pointer(&uuid)), uintptr(d)),
	)
	attribute := func(which uintptr) int {
		var value int32
		if err == nil {
			err = cuDeviceGetAttribute.call(uintptr(unsafe.Pointer(&value)), which, uintptr(d))
		}
		return int(value)
	}
	p := Properties{
		Name:        unix.ByteSliceToString(name[:]),
		UUID:        uuid,
		PCIBusID:    strings.ToLower(unix.ByteSliceToString(bus[:])),
		Major:       attribute(attributeMajor),
		Minor:       attribute(attributeMinor),
		SMs:         attribute(attributeSMs),
		SharedBytes: attribute(attributeSharedOptIn),
		L2Bytes:     attribute(attributeL2Bytes),
		VMM:         attribute(attributeVMM) != 0,
		POSIXFD:     attribute(attributePOSIXFD) != 0,
		RDMA:        attribute(attributeRDMAWithVMM) != 0,
		DMABuf:      attribute(attributeDMABuf) != 0,
		Pools:       attribute(attributePools) != 0,
	}
	if err != nil {
		return p, err
	}
	// Neither is needed on one host, so a driver may decline to answer.
	p.Fabric, p.HostNUMA = attribute(attributeFabric) != 0, max(attribute(attributeHostNUMA), 0)
	return p, nil
}

// CanAccessPeer reports whether kernels on d can use peer's memory. Unlike the
// driver, it says that a GPU can access itself.
func (d Device) CanAccessPeer(peer Device) (bool, error) {
	if d == peer {
		return true, nil
	}
	var can int32
	err := cuDeviceCanAccessPeer.call(uintptr(unsafe.Pointer(&can)), uintptr(d), uintptr(peer))
	return can != 0, err
}

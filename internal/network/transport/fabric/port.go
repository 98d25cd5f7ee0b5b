//go:build fabric && cgo && linux

package fabric

/*
#include <stdlib.h>
#include "shim.h"
*/
import "C"

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"unsafe"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
)

// The shim has room for the caller's regions and the transport's own.
var _ = [1]int{}[C.SHIM_REGIONS-transport.MaxRegions-1]

// flushContext is the index that is kept for the read that flushes GPU memory.
const flushContext = 0

// port is one endpoint.
type port struct {
	c    *C.shim_port // It is nil once the port is closed.
	name string
	// index is the port's place among the device's.
	index int
	own   portInfo
	// closeErr is why shutting the port failed.
	closeErr error

	// writes holds the unfinished writes by their context's index, and free the other indexes.
	writes [C.SHIM_CONTEXTS]posted
	free   []C.int
	// self and flush are used if a region is on the GPU.
	self  C.fi_addr_t
	flush link.Flush
}

type posted struct {
	link  *link.Link
	tag   transport.Tag
	bytes int64
}

// portInfo holds what peers need to reach a port.
type portInfo struct {
	Provider string
	Name     []byte
	// Peers is the number of the rank's peers.
	Peers int
	// Bases holds the remote address of each region's first byte, which is 0 for
	// a provider that takes offsets.
	Bases, Keys []uint64
}

func (d *driver) openPort(index int, regions []transport.Region) (*port, error) {
	p := &port{c: (*C.shim_port)(C.calloc(1, C.sizeof_shim_port)), name: d.ports[index].Name, index: index}
	for index := range C.int(C.SHIM_CONTEXTS) {
		if index != flushContext {
			p.free = append(p.free, index)
		}
	}
	gpu := slices.ContainsFunc(regions, func(r transport.Region) bool { return r.GPU })
	openErr := errors.New("libfabric no longer offers this port")
	err := d.query(gpu, func(info *C.struct_fi_info) bool {
		if want := d.domains[index]; want != "" && want != C.GoString(info.domain_attr.name) {
			return false
		}
		openErr = p.open(info, gpu)
		return true
	})
	if err == nil {
		err = openErr
	}
	for i := 0; err == nil && i < len(regions); i++ {
		err = p.register(i, regions[i])
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("%s: %w", p.name, err), p.close())
	}
	return p, nil
}

// open tries for a descriptor to sleep on, which not every provider has.
func (p *port) open(info *C.struct_fi_info, gpu bool) error {
	if limit := uint64(info.ep_attr.max_msg_size); limit < transport.MaxWriteBytes {
		return fmt.Errorf("the largest message has %d bytes, and %d are needed", limit, transport.MaxWriteBytes)
	}
	if C.shim_open(p.c, info, C.bool(gpu), true) < 0 {
		C.shim_close(p.c)
		if err := p.checkSetUp(C.shim_open(p.c, info, C.bool(gpu), false)); err != nil {
			return err
		}
	}
	p.own = portInfo{Provider: C.GoString(info.fabric_attr.prov_name), Name: C.GoBytes(unsafe.Pointer(&p.c.name), C.int(p.c.name_bytes))}
	return nil
}

// checkSetUp converts the result of a set-up function.
func (p *port) checkSetUp(result C.int) error {
	err := check(result)
	if result == -C.FI_ENOMEM || result == -C.FI_EPERM {
		err = fmt.Errorf("%w; raise the locked-memory limit with `ulimit -l unlimited`, or in a container with --ulimit memlock=-1", err)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", C.GoString(p.c.failed_call), err)
	}
	return nil
}

// register asks for a random key. Where the provider lets it choose, a stranger
// who reaches the port then cannot write to the region.
func (p *port) register(index int, r transport.Region) error {
	var key [8]byte
	_, _ = rand.Read(key[:])
	try := func(ordinal, dmabuf int) error {
		return p.checkSetUp(C.shim_register(p.c, C.int(index), C.uintptr_t(r.Addr), C.size_t(r.Bytes), C.int(ordinal), C.int(dmabuf), C.uint64_t(binary.LittleEndian.Uint64(key[:])>>1)))
	}
	var err error
	if !r.GPU {
		err = try(-1, -1)
	} else if err = try(r.Ordinal, r.DmabufFD); err != nil && r.DmabufFD >= 0 {
		err = try(r.Ordinal, -1)
	}
	if err != nil {
		return fmt.Errorf("registering %d bytes: %w", r.Bytes, err)
	}
	base := uint64(0)
	if p.c.info.domain_attr.mr_mode&C.FI_MR_VIRT_ADDR != 0 {
		base = uint64(r.Addr)
	}
	p.own.Bases, p.own.Keys = append(p.own.Bases, base), append(p.own.Keys, uint64(p.c.keys[index]))
	return nil
}

// insert makes a port addressable. The provider reads as many bytes of name as its
// format has, so name is padded.
func (p *port) insert(name []byte) (C.fi_addr_t, error) {
	var padded [C.SHIM_NAME_BYTES + 1]byte
	copy(padded[:C.SHIM_NAME_BYTES], name)
	var address C.fi_addr_t
	if err := check(C.shim_insert(p.c, unsafe.Pointer(&padded), &address)); err != nil {
		return 0, fmt.Errorf("fi_av_insert: %w", err)
	}
	return address, nil
}

func (p *port) close() error {
	c := p.c
	p.c = nil
	defer C.free(unsafe.Pointer(c))
	if err := check(C.shim_close(c)); err != nil {
		return fmt.Errorf("closing %s: %w", p.name, err)
	}
	return nil
}

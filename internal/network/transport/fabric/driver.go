//go:build fabric && cgo && linux

package fabric

/*
// AWS's installer puts the headers for EFA here.
#cgo CFLAGS: -I/opt/amazon/efa/include
#cgo LDFLAGS: -ldl
#include <stdlib.h>
#include "shim.h"
*/
import "C"

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"unsafe"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
	"github.com/shunter-ep/shunter/internal/network/transport/nic"
)

// Built says whether this build can use libfabric.
const Built = true

// socketProviders run over IP, and are bound to the job's address.
var socketProviders = []string{"tcp", "net", "sockets", "udp"}

// errSlingshot is for the provider cxi, which refuses completion data in fi_writemsg.
var errSlingshot = errors.New("libfabric's provider cxi is for Slingshot, which Shunter does not support")

var load = sync.OnceValue(func() error {
	name := C.CString("libfabric.so.1")
	defer C.free(unsafe.Pointer(name))
	if cause := C.shim_load(name); cause != nil {
		return fmt.Errorf("loading libfabric: %s; install it (on Debian, libfabric1; for EFA, AWS's installer), or add its directory to LD_LIBRARY_PATH", C.GoString(cause))
	}
	return nil
})

// check converts a result of the shim.
func check(result C.int) error {
	if result >= 0 {
		return nil
	}
	return errors.New(C.GoString(C.shim_strerror(-result)))
}

type driver struct {
	provider string
	// source is the address to bind to, for a socket provider.
	source string
	ports  []link.Port
	// domains names each port's domain, or is empty for any.
	domains []string
}

// New returns the driver for a rank's RDMA ports. Given none, it uses the provider
// that FI_PROVIDER selects, or else libfabric's first choice.
func New(job transport.Job, ports []nic.Port) (link.Driver, error) {
	if err := load(); err != nil {
		return nil, err
	}
	// libfabric applies the process's FI_PROVIDER itself, in all of its forms.
	d := new(driver)
	if asked := job.Getenv("FI_PROVIDER"); !strings.ContainsAny(asked, ",^") {
		d.provider = asked
	}
	if len(ports) > 0 {
		d.provider = cmp.Or(d.provider, map[nic.Kind]string{nic.EFA: "efa"}[ports[0].Kind], "verbs")
	}
	if d.provider == "cxi" {
		return nil, errSlingshot
	}
	var domains []string
	err := d.query(false, func(info *C.struct_fi_info) bool {
		provider := C.GoString(info.fabric_attr.prov_name)
		if len(domains) == 0 {
			d.provider = provider
		}
		if name := C.GoString(info.domain_attr.name); provider == d.provider && !slices.Contains(domains, name) {
			domains = append(domains, name)
		}
		return false
	})
	if err != nil {
		return nil, err
	}
	if err := d.choosePorts(job, ports, domains); err != nil {
		return nil, err
	}
	return d, nil
}

func (d *driver) choosePorts(job transport.Job, ports []nic.Port, domains []string) error {
	core, _, _ := strings.Cut(d.provider, ";")
	add := func(domain, name string, speed float64, position int) {
		d.domains, d.ports = append(d.domains, domain), append(d.ports, link.Port{Name: name, Speed: speed, Position: position})
	}
	switch {
	case core == "cxi":
		return errSlingshot
	case len(ports) > 0:
		for _, p := range ports {
			// A domain stands for a whole device, which EFA names with a suffix.
			i := slices.IndexFunc(domains, func(name string) bool { return strings.TrimSuffix(name, "-rdm") == p.Device })
			if i < 0 {
				return fmt.Errorf("libfabric's provider %s has the domains %v but none for %v; the verbs provider needs an IP address on each port", d.provider, domains, p)
			}
			add(domains[i], p.String(), p.Gbps, p.Position)
		}
	case slices.Contains(socketProviders, core):
		if !job.Listen.IsValid() || job.Listen.IsUnspecified() {
			return fmt.Errorf("libfabric's provider %s needs the address of one interface, not %v; name one in NCCL_SOCKET_IFNAME", d.provider, job.Listen)
		}
		d.source = job.Listen.String()
		for range max(1, job.Rails) {
			add("", core+" "+d.source, 1, 0)
		}
	default:
		for _, domain := range domains[:min(len(domains), cmp.Or(job.Rails, transport.MaxRails))] {
			add(domain, domain, 1, 0)
		}
	}
	return nil
}

// query shows visit each endpoint that libfabric offers, until it returns true.
func (d *driver) query(gpu bool, visit func(*C.struct_fi_info) bool) error {
	provider, source := optional(d.provider), optional(d.source)
	defer C.free(unsafe.Pointer(provider))
	defer C.free(unsafe.Pointer(source))
	var list *C.struct_fi_info
	if err := check(C.shim_getinfo(provider, source, C.bool(gpu), &list)); err != nil {
		memory := map[bool]string{false: "host", true: "GPU"}[gpu]
		return fmt.Errorf("libfabric has no provider %q that writes to %s memory with completion data: %w; check FI_PROVIDER against `fi_info -t FI_EP_RDM -c FI_RMA`", cmp.Or(d.provider, "any"), memory, err)
	}
	defer C.shim_freeinfo(list)
	for info := list; info != nil && !visit(info); {
		info = info.next
	}
	return nil
}

func optional(s string) *C.char {
	if s == "" {
		return nil
	}
	return C.CString(s)
}

func (d *driver) Ports() []link.Port { return d.ports }

func (d *driver) TryGPU(trial transport.Region) error {
	for i := range d.ports {
		p, err := d.openPort(i, []transport.Region{trial})
		if err != nil {
			return err
		}
		if err := p.close(); err != nil {
			return err
		}
	}
	return nil
}

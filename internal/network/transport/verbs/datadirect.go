package verbs

import (
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/nic"
)

// A ConnectX-8 in a Grace system has two ways to a GPU. Its network function reaches the
// GPU through the CPU. A second PCI device, called Data Direct, shares a switch with the
// GPU, and serves only memory that was registered for it.

// accessDataDirect is MLX5DV_REG_DMABUF_ACCESS_DATA_DIRECT.
const accessDataDirect = 1

// DataDirectPath returns the path below sysfs of a port's Data Direct device, or "" if it
// has none.
func DataDirectPath(p nic.Port) string {
	lib, err := load()
	if err != nil {
		return "" // New reports it.
	}
	return lib.findDataDirect(p)
}

func (l *library) findDataDirect(p nic.Port) string {
	if l.dataDirectPath == 0 || l.regDataDirectMR == 0 {
		return ""
	}
	var d domain
	defer func() { _ = d.close() }()
	path := make([]byte, unix.PathMax)
	if d.open(l, p.Device) != nil || status(call(l.dataDirectPath, d.context, uintptr(unsafe.Pointer(&path[0])), uintptr(len(path)))) != nil {
		return ""
	}
	return unix.ByteSliceToString(path)
}

func (d *domain) registerDataDirect(r transport.Region, access uintptr) (*ibvMR, error) {
	fd, err := r.ExportForPCIe()
	if err != nil {
		return nil, err
	}
	defer unix.Close(fd)
	mr, err := d.make("by Data Direct", d.lib.regDataDirectMR, d.lib.deregMR,
		d.pd, 0, uintptr(r.Bytes), uintptr(r.Addr), uintptr(fd), access|d.ordering(), accessDataDirect)
	return at[ibvMR](mr), err
}

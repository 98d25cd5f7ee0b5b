// Package nic finds a host's RDMA ports in sysfs and decides which of them a rank uses. It
// needs no RDMA library.
package nic

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// Sysfs is the directory where sysfs is mounted.
type Sysfs string

// Host is the sysfs of this machine.
const Host Sysfs = "/sys"

// Kind is the network that a port belongs to. Only ports of one kind can be linked.
type Kind string

// The kinds of port that can be used.
const (
	InfiniBand Kind = "InfiniBand"
	RoCE       Kind = "RoCE"
	EFA        Kind = "EFA"
)

// Port is one port of an RDMA device.
type Port struct {
	Device string
	Number int
	Kind   Kind
	Gbps   float64
	// GID is the address to send from. It is unset for EFA.
	GID GID
	// Position is the port's place among all of the host's, in the order of their PCI
	// addresses. A rail-only network joins only ports of equal position.
	Position int
	// DataDirect is set by UseDataDirect.
	DataDirect bool

	place place
	// fault says why the port cannot be used, if it cannot.
	fault error
}

// String names the port as NCCL_IB_HCA does.
func (p Port) String() string { return fmt.Sprintf("%s:%d", p.Device, p.Number) }

// Names lists ports for a message.
func Names(ports []Port) string {
	if len(ports) == 0 {
		return "none"
	}
	names := make([]string, len(ports))
	for i, p := range ports {
		names[i] = p.String()
	}
	return strings.Join(names, ", ")
}

func (s Sysfs) devices() string { return filepath.Join(string(s), "class/infiniband") }

func (s Sysfs) dir(p Port) string {
	return filepath.Join(s.devices(), p.Device, "ports", strconv.Itoa(p.Number))
}

// read returns a sysfs attribute, or "" if it cannot be read. The kernel refuses
// to show some, such as the type of an empty GID entry.
func read(path ...string) string {
	data, _ := os.ReadFile(filepath.Join(path...))
	return strings.TrimSpace(string(data))
}

// scan lists every port, in the order of PCI addresses, which hosts of one model
// share even when their devices' names differ.
func (s Sysfs) scan() ([]Port, error) {
	devices, err := os.ReadDir(s.devices())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("listing the RDMA devices: %w", err)
	}
	var ports []Port
	files := s.deviceFiles()
	for _, device := range devices {
		numbers, err := os.ReadDir(filepath.Join(s.devices(), device.Name(), "ports"))
		if err != nil {
			return nil, fmt.Errorf("listing the ports of %s: %w", device.Name(), err)
		}
		for _, entry := range numbers {
			if number, err := strconv.Atoi(entry.Name()); err == nil {
				ports = append(ports, s.describe(device.Name(), number, files[device.Name()]))
			}
		}
	}
	slices.SortFunc(ports, func(a, b Port) int {
		return cmp.Or(cmp.Compare(a.place.address(), b.place.address()), cmp.Compare(a.Device, b.Device), a.Number-b.Number)
	})
	for i := range ports {
		ports[i].Position = i
	}
	return ports, nil
}

// deviceFiles returns the file through which libibverbs opens each device.
func (s Sysfs) deviceFiles() map[string]string {
	files, class := map[string]string{}, filepath.Join(string(s), "class/infiniband_verbs")
	entries, _ := os.ReadDir(class) // It is missing until ib_uverbs is loaded.
	for _, entry := range entries {
		files[read(class, entry.Name(), "ibdev")] = filepath.Join(string(s), "../dev/infiniband", entry.Name())
	}
	return files
}

// errWithheld marks a device of the host that this container or job has not been given.
// Sysfs lists it all the same.
var errWithheld = errors.New("this container or job has not been given it")

// tryOpen returns why a device's file cannot be opened, or nil.
func tryOpen(path string) error {
	if path == "" {
		return errors.New("it has no uverbs device; load the kernel module ib_uverbs")
	}
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	switch {
	case err == nil:
		return file.Close()
	// A cgroup that withholds a device answers EPERM, and a file's mode EACCES.
	case errors.Is(err, fs.ErrNotExist), errors.Is(err, syscall.EPERM):
		return fmt.Errorf("%w (%w)", errWithheld, err)
	}
	return fmt.Errorf("%w; this user must be able to read and write /dev/infiniband/uverbs*", err)
}

func (s Sysfs) describe(device string, number int, file string) Port {
	pci := filepath.Join(s.devices(), device, "device")
	p := Port{Device: device, Number: number, Kind: InfiniBand, place: locate(pci)}
	dir := s.dir(p)
	// The rate reads like "400 Gb/sec (4X NDR)".
	if _, err := fmt.Sscan(read(dir, "rate"), &p.Gbps); err != nil || p.Gbps <= 0 {
		p.Gbps = 1
	}
	if driver, _ := os.Readlink(filepath.Join(pci, "driver")); filepath.Base(driver) == "efa" {
		p.Kind = EFA
	} else if read(dir, "link_layer") == "Ethernet" {
		p.Kind = RoCE
	}
	if err := tryOpen(file); err != nil {
		p.fault = err
	} else if nodeType := read(s.devices(), device, "node_type"); p.Kind != EFA && !strings.HasSuffix(nodeType, ": CA") {
		p.fault = fmt.Errorf("its node type is %q, not InfiniBand, RoCE or EFA", nodeType)
	} else if state := read(dir, "state"); !strings.HasSuffix(state, ": ACTIVE") {
		p.fault = fmt.Errorf("its state is %q, not ACTIVE; check its cable and the subnet manager", state)
	}
	return p
}

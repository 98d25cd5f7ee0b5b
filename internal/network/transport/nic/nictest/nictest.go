// Package nictest makes up sysfs trees.
package nictest

import (
	"cmp"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
)

// Tree is a made-up sysfs.
type Tree struct {
	t testing.TB
	// Root is its directory. The directory dev lies beside it.
	Root string
}

// NIC describes one port. Unset fields give an active 400 Gb/s InfiniBand port 1.
type NIC struct {
	Name string
	// Path is the way down from the host bridge, as "pci0000:00/0000:00:01.0/0000:01:00.0".
	// It is empty for a software device.
	Path                    string
	NUMA, Port, Gbps        int
	Ethernet                bool
	State, NodeType, Driver string
	// Withheld leaves out the device's file, as in a container that has not been given it.
	Withheld bool
	// GIDs holds entries such as "10.0.0.1 v2", or "" for an empty one.
	GIDs []string
}

// New returns a tree with the given ports.
func New(t testing.TB, nics ...NIC) *Tree {
	tree := &Tree{t, filepath.Join(t.TempDir(), "sys")}
	for _, n := range nics {
		tree.AddNIC(n)
	}
	return tree
}

// Write makes a file below the root.
func (tree *Tree) Write(value any, path ...string) {
	name := filepath.Join(tree.Root, filepath.Join(path...))
	if err := cmp.Or(os.MkdirAll(filepath.Dir(name), 0o755), os.WriteFile(name, fmt.Appendln(nil, value), 0o644)); err != nil {
		tree.t.Fatal(err)
	}
}

func (tree *Tree) link(target string, path ...string) {
	name := filepath.Join(tree.Root, filepath.Join(path...))
	if err := cmp.Or(os.MkdirAll(filepath.Dir(name), 0o755), os.Symlink(filepath.Join(tree.Root, target), name)); err != nil && !os.IsExist(err) {
		tree.t.Fatal(err)
	}
}

// AddDevice adds a PCI device, such as a GPU, and returns its bus id.
func (tree *Tree) AddDevice(path string, numa int) string {
	tree.Write(numa, "devices", path, "numa_node")
	tree.link("devices/"+path, "bus/pci/devices", filepath.Base(path))
	return filepath.Base(path)
}

// AddNIC adds a port, and its device if that is new.
func (tree *Tree) AddNIC(n NIC) {
	device := "class/infiniband/" + n.Name
	tree.Write(cmp.Or(n.NodeType, "1: CA"), device, "node_type")
	tree.Write(n.Name, "class/infiniband_verbs/uverbs_"+n.Name, "ibdev")
	if !n.Withheld {
		tree.Write("", "../dev/infiniband/uverbs_"+n.Name)
	}
	if n.Path != "" {
		tree.AddDevice(n.Path, n.NUMA)
		tree.link("devices/"+n.Path, device, "device")
		tree.link("bus/pci/drivers/"+cmp.Or(n.Driver, "mlx5_core"), "devices", n.Path, "driver")
	}
	port := filepath.Join(device, "ports", strconv.Itoa(cmp.Or(n.Port, 1)))
	tree.Write(cmp.Or(n.State, "4: ACTIVE"), port, "state")
	tree.Write(fmt.Sprintf("%d Gb/sec (4X NDR)", cmp.Or(n.Gbps, 400)), port, "rate")
	tree.Write(map[bool]string{false: "InfiniBand", true: "Ethernet"}[n.Ethernet], port, "link_layer")
	if n.GIDs == nil {
		n.GIDs = []string{"fe80::1 v1"}
	}
	for i, entry := range n.GIDs {
		addr, version, _ := strings.Cut(entry, " ")
		tree.Write(netip.AddrFrom16(netip.MustParseAddr(cmp.Or(addr, "::")).As16()).StringExpanded(), port, "gids", strconv.Itoa(i))
		if version != "" {
			tree.Write(map[string]string{"v1": "IB/RoCE v1", "v2": "RoCE v2"}[version], port, "gid_attrs/types", strconv.Itoa(i))
		}
	}
}

// Env returns a Getenv for assignments such as "A=1 B=2".
func Env(assignments string) func(string) string {
	values := map[string]string{}
	for assignment := range strings.FieldsSeq(assignments) {
		name, value, _ := strings.Cut(assignment, "=")
		values[name] = value
	}
	return func(name string) string { return values[name] }
}

package testenv

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"testing"
)

// Interface is the name of each namespace's link to the others.
const Interface = "eth0"

// Namespace is a network namespace that stands in for a host. It has loopback and
// Interface, and no way to any network but the test's own.
type Namespace struct {
	// Addr is the address of Interface.
	Addr netip.Addr
	// Path names the namespace to nsenter and ip while the test runs.
	Path string
}

// Network returns n namespaces, at most 253, joined by veth pairs to one bridge.
// They have no names, so they go away with the test even if it is killed. It
// needs Linux, root, ip and nsenter, and calls Need for them.
func Network(t testing.TB, n int) []*Namespace {
	t.Helper()
	for _, program := range []string{"ip", "nsenter"} {
		_, err := exec.LookPath(program)
		Need(t, err == nil, "network namespaces need the program "+program)
	}
	bridge := newNamespace(t)
	bridge.IP(t, "link", "add", "br0", "up", "type", "bridge")
	hosts := make([]*Namespace, n)
	for i := range hosts {
		h := newNamespace(t)
		h.Addr = netip.AddrFrom4([4]byte{10, 213, 0, byte(i + 1)})
		port := fmt.Sprintf("port%d", i)
		bridge.IP(t, "link", "add", port, "up", "master", "br0", "type", "veth", "peer", "name", Interface, "netns", h.Path)
		h.IP(t, "address", "add", h.Addr.String()+"/24", "dev", Interface)
		h.IP(t, "link", "set", Interface, "up")
		h.IP(t, "link", "set", "lo", "up")
		hosts[i] = h
	}
	return hosts
}

func newNamespace(t testing.TB) *Namespace {
	t.Helper()
	handle, err := unshareNetwork()
	Need(t, err == nil, fmt.Sprintf("cannot make a network namespace, which takes root on Linux: %v", err))
	t.Cleanup(func() { handle.Close() })
	return &Namespace{Path: fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), handle.Fd())}
}

// Command is like exec.CommandContext for a program that runs in the namespace.
// The command's process is the program's own, so signals reach it.
func (n *Namespace) Command(ctx context.Context, program string, args ...string) *exec.Cmd {
	return exec.CommandContext(ctx, "nsenter", append([]string{"--net=" + n.Path, "--", program}, args...)...)
}

// IP runs ip in the namespace, and fails the test if that fails.
func (n *Namespace) IP(t testing.TB, args ...string) {
	t.Helper()
	if out, err := n.Command(t.Context(), "ip", args...).CombinedOutput(); err != nil {
		t.Fatalf("ip %v: %v\n%s", args, err, out)
	}
}

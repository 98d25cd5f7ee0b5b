// Package netif chooses the addresses of this host on which a rank listens for
// control and TCP data connections. It follows the variables that clusters
// already set for NCCL, NVSHMEM and Gloo.
package netif

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/shunter-ep/shunter/internal/sys/clock"
	"github.com/shunter-ep/shunter/internal/sys/limits"
	"github.com/shunter-ep/shunter/internal/sys/nofork"
)

// Interface is a network interface that is up, with its preferred address.
type Interface struct {
	Name string
	Addr netip.Addr
}

// String returns the name and the address.
func (i Interface) String() string { return fmt.Sprintf("%s (%s)", i.Name, i.Addr) }

// Choose returns this host's address. toward is the rendezvous, as a host or as
// host:port, or empty if there is none yet. The first rule that applies decides:
//
//  1. NCCL_SOCKET_IFNAME, NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME or
//     GLOO_SOCKET_IFNAME, the first that is set. It is an error if that one
//     matches no interface.
//  2. Loopback, if toward is on loopback.
//  3. The source address of the route to toward.
//  4. NCCL's preference: ib*, then all but docker*, lo* and virbr*, then those.
//
// Apart from looking up a host name, it sends no packet.
func Choose(getenv func(string) string, toward string) (_ netip.Addr, err error) {
	to := destination(toward)
	var up []Interface
	var routed netip.Addr
	// The kernel is asked through sockets, which are closed again at once.
	nofork.Do(func() {
		if up, err = interfaces(); err == nil {
			routed, err = source(to)
		}
	})
	if err != nil {
		return netip.Addr{}, fmt.Errorf("list the network interfaces: %w", limits.Explain(err))
	}
	found, err := pick(getenv, up, routed)
	if err != nil {
		return netip.Addr{}, err
	}
	return found[0].Addr, nil
}

// pick applies the rules to the interfaces in up, and returns those that match, the best
// first. routed is the source address toward the rendezvous, or invalid if there is none.
func pick(getenv func(string) string, up []Interface, routed netip.Addr) ([]Interface, error) {
	for _, v := range variables {
		value := strings.TrimSpace(getenv(v.name))
		if value == "" {
			continue
		}
		f := parseFilter(value, v.exact)
		found := f.apply(up)
		if len(found) == 0 {
			return nil, fmt.Errorf("%s=%s matches no interface that is up and has an address; this host has %s: correct or unset the variable",
				v.name, value, describe(up))
		}
		if f.exclude {
			found = afterExclusion(found, routed)
		}
		return found, nil
	}
	if routed.IsValid() {
		for _, i := range up {
			if i.Addr == routed {
				return []Interface{i}, nil
			}
		}
		// The route starts from an address that is not its interface's first.
		return []Interface{{Name: nameOf(routed), Addr: routed}}, nil
	}
	for _, value := range []string{"ib", "^docker,lo,virbr", "docker", "lo", "virbr"} {
		if found := parseFilter(value, false).apply(up); len(found) > 0 {
			return found, nil
		}
	}
	return nil, fmt.Errorf("no network interface is up and has an address: bring one up, if only loopback")
}

// afterExclusion orders what a ^ list left over. Such a list states no
// preference, so the route to the rendezvous goes first, and loopback, which no
// other host can reach, stays only if it is that route or all that is left.
func afterExclusion(found []Interface, routed netip.Addr) []Interface {
	var first, rest []Interface
	for _, i := range found {
		switch {
		case i.Addr == routed && routed.IsLoopback():
			return []Interface{i}
		case i.Addr == routed:
			first = append(first, i)
		case !i.Addr.IsLoopback():
			rest = append(rest, i)
		}
	}
	if len(first)+len(rest) == 0 {
		return found
	}
	return append(first, rest...)
}

func describe(up []Interface) string {
	if len(up) == 0 {
		return "none"
	}
	names := make([]string, len(up))
	for n, i := range up {
		names[n] = i.String()
	}
	return strings.Join(names, ", ")
}

// interfaces returns the interfaces that are up and have a usable address.
func interfaces() ([]Interface, error) {
	all, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	var up []Interface
	for _, i := range all {
		if i.Flags&net.FlagUp == 0 || i.Flags&net.FlagRunning == 0 {
			continue
		}
		if a := preferred(addresses(i)); a.IsValid() {
			up = append(up, Interface{i.Name, a})
		}
	}
	return up, nil
}

// preferred returns the first IPv4 address, or else the first IPv6 address that
// is not link-local: a link-local one means nothing without the peer's zone.
func preferred(addrs []netip.Addr) netip.Addr {
	if n := slices.IndexFunc(addrs, netip.Addr.Is4); n >= 0 {
		return addrs[n]
	}
	for _, a := range addrs {
		if !a.IsLinkLocalUnicast() {
			return a
		}
	}
	return netip.Addr{}
}

func addresses(i net.Interface) []netip.Addr {
	addrs, _ := i.Addrs() // An interface that has just gone has no addresses.
	var out []netip.Addr
	for _, a := range addrs {
		if p, err := netip.ParsePrefix(a.String()); err == nil {
			out = append(out, p.Addr().Unmap())
		}
	}
	return out
}

// nameOf returns the name of the interface that has the address a.
func nameOf(a netip.Addr) string {
	all, _ := net.Interfaces()
	for _, i := range all {
		if slices.Contains(addresses(i), a) {
			return i.Name
		}
	}
	return "unnamed"
}

const lookupTimeout = 5 * time.Second

// destination returns an address of toward, or an invalid one if it has none.
func destination(toward string) netip.Addr {
	if host, _, err := net.SplitHostPort(toward); err == nil {
		toward = host
	}
	if toward == "" {
		return netip.Addr{}
	}
	ctx, cancel := clock.WithTimeout(context.Background(), lookupTimeout)
	defer cancel()
	addrs, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", toward)
	for n := range addrs {
		addrs[n] = addrs[n].Unmap()
	}
	return preferred(addrs)
}

// source returns the address from which this host would reach another, or an
// invalid address if that is unknown. Connecting a UDP socket only consults the
// routing table.
func source(to netip.Addr) (netip.Addr, error) {
	if !to.IsValid() {
		return netip.Addr{}, nil
	}
	const anyPort = 9
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(to, anyPort)))
	if err = limits.Explain(err); limits.Exhausted(err) {
		return netip.Addr{}, err
	} else if err != nil {
		return netip.Addr{}, nil
	}
	defer conn.Close()
	return conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap(), nil
}

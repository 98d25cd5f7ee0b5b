package nofork

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/shunter-ep/shunter/internal/sys/limits"
)

// addressTime is how long Dial tries each but the last of a host's addresses.
const addressTime = 2 * time.Second

// Dial connects over "tcp" or "unix" as package net does, with a socket that forked
// children close. A lack of descriptors or ports is explained, as by package limits.
func Dial(ctx context.Context, network, address string) (net.Conn, error) {
	if _, err := netip.ParseAddrPort(address); err == nil || network != "tcp" {
		return dial(ctx, network, address)
	}
	// A fork must not wait for a name server, so the name is looked up first.
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	addrs, err := LookUp(ctx, host)
	for i, addr := range addrs {
		attempt, cancel := ctx, func() {}
		if i < len(addrs)-1 {
			attempt, cancel = context.WithTimeout(ctx, addressTime)
		}
		conn, failure := dial(attempt, network, net.JoinHostPort(addr.Unmap().String(), port))
		if cancel(); failure == nil {
			return conn, nil
		}
		err = cmp.Or(err, failure)
	}
	return nil, err
}

// LookUp returns the addresses of a host.
func LookUp(ctx context.Context, host string) ([]netip.Addr, error) {
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	if err != nil {
		// A resolver that cannot open its files says that there is no such host.
		err = cmp.Or(limits.Probe(), err)
	}
	return addrs, err
}

func dial(ctx context.Context, network, address string) (net.Conn, error) {
	begin()
	opened := sync.OnceFunc(end)
	defer opened()
	// Control runs between the making of the socket and the wait for the peer.
	dialer := net.Dialer{Control: func(_, _ string, raw syscall.RawConn) error {
		markRaw(raw)
		opened()
		return nil
	}}
	conn, err := dialer.DialContext(ctx, network, address)
	// With IPv6, the same error also means that the host has no such address.
	if to, _ := netip.ParseAddrPort(address); errors.Is(err, syscall.EADDRNOTAVAIL) && to.Addr().Is4() {
		return nil, limits.Ports(err)
	}
	return conn, limits.Explain(err)
}

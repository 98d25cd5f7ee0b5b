// Package metrics shows the ranks of a process to Prometheus. It reads them only
// when it is scraped, and so adds nothing to a call.
package metrics

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/shunter-ep/shunter/internal/sys/nofork"
)

// ports is the number of consecutive ports that are tried, since all processes of a host are
// given the same one.
const ports = 64

// Address is where to serve.
type Address struct {
	Host string
	Port int
}

// ParseAddress reads a port, which is on loopback, or a host and a port.
func ParseAddress(text string) (Address, error) {
	host, port, err := "", text, error(nil)
	if strings.Contains(text, ":") {
		host, port, err = net.SplitHostPort(text)
	}
	number, bad := strconv.ParseUint(port, 10, 16)
	if err != nil || bad != nil {
		return Address{}, fmt.Errorf("%q is not a port such as 9464, or an address such as 0.0.0.0:9464", text)
	}
	return Address{cmp.Or(host, "127.0.0.1"), int(number)}, nil
}

// server serves all the ranks of this process that ask for one address.
type server struct {
	http    *http.Server
	bound   string
	stopped chan struct{}
	ranks   collector
}

var (
	serversMu sync.Mutex
	servers   = map[Address]*server{}
)

// Serve shows a rank at /metrics until stop is called, and returns the host and
// port that it has got.
func Serve(at Address, rank Source) (bound string, stop func(), err error) {
	serversMu.Lock()
	defer serversMu.Unlock()
	s := servers[at]
	if s == nil {
		if s, err = start(at); err != nil {
			return "", nil, err
		}
		servers[at] = s
	}
	s.ranks.add(&rank)
	return s.bound, sync.OnceFunc(func() {
		serversMu.Lock()
		defer serversMu.Unlock()
		if s.ranks.remove(&rank) == 0 {
			delete(servers, at)
			_ = s.http.Close()
			<-s.stopped
		}
	}), nil
}

func start(at Address) (*server, error) {
	listener, err := listen(at)
	if err != nil {
		return nil, err
	}
	s := &server{bound: listener.Addr().String(), stopped: make(chan struct{})}
	registry := prometheus.NewRegistry()
	registry.MustRegister(&s.ranks)
	routes := http.NewServeMux()
	routes.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4}))
	s.http = &http.Server{Handler: routes, ReadHeaderTimeout: 10 * time.Second, WriteTimeout: time.Minute, IdleTimeout: 5 * time.Minute}
	go func() {
		defer close(s.stopped)
		_ = s.http.Serve(listener)
	}()
	return s, nil
}

func listen(at Address) (net.Listener, error) {
	last := min(at.Port+ports-1, 1<<16-1)
	for port := at.Port; port <= last; port++ {
		listener, err := nofork.Listen("tcp", net.JoinHostPort(at.Host, strconv.Itoa(port)))
		if !errors.Is(err, syscall.EADDRINUSE) {
			return listener, err
		}
	}
	return nil, fmt.Errorf("the ports from %d to %d of %s are all in use", at.Port, last, at.Host)
}

// Package choose sets up a transport in two collective phases. Transport decides
// which one the job uses and whether it reaches GPU memory. The caller then makes
// its regions to suit, and Connect links the ranks.
package choose

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/fabric"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
	"github.com/shunter-ep/shunter/internal/network/transport/nic"
	"github.com/shunter-ep/shunter/internal/network/transport/tcp"
	"github.com/shunter-ep/shunter/internal/network/transport/verbs"
	"github.com/shunter-ep/shunter/internal/sys/limits"
)

// The values of SHUNTER_TRANSPORT.
const (
	Auto   = "auto"
	Verbs  = "verbs"
	Fabric = "fabric"
	TCP    = "tcp"
)

// Choice is the transport that all ranks have agreed on. It holds no resource.
type Choice struct {
	// Name is Verbs, Fabric or TCP.
	Name string
	// DirectGPU says that some rank offered GPU memory, and that all that did could
	// register it. Otherwise Connect must be given host regions only.
	DirectGPU bool

	job    transport.Job
	driver link.Driver
}

// machine is what the choice depends on, apart from the job.
type machine struct {
	sysfs nic.Sysfs
	// id is shared by all ranks under one kernel, whatever their namespaces.
	id        string
	newVerbs  func([]nic.Port, nic.Settings) (link.Driver, error)
	newFabric func(transport.Job, []nic.Port) (link.Driver, error)
}

// Transport picks the job's transport. All ranks call it, and all get the same
// Name and DirectGPU, or all get an error. want is one of the names above, and
// empty means Auto. trial is a piece of GPU memory, made as the real regions
// would be, or nil on a rank that has none to offer.
func Transport(ctx context.Context, job transport.Job, want string, trial *transport.Region) (*Choice, error) {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // Without /proc there are no NICs to share.
	choice, err := machine{nic.Host, string(id), verbs.New, fabric.New}.choose(ctx, job, want, trial)
	if err != nil {
		return nil, fmt.Errorf("choosing a transport: %w", err)
	}
	return choice, nil
}

func (m machine) choose(ctx context.Context, job transport.Job, want string, trial *transport.Region) (*Choice, error) {
	if job.Getenv == nil {
		job.Getenv = os.Getenv
	}
	if job.Log == nil {
		job.Log = slog.New(slog.DiscardHandler)
	}
	if job.Timeout <= 0 {
		return nil, fmt.Errorf("the timeout %v is not positive", job.Timeout)
	}
	own, err := m.propose(job, want)
	// A file of sysfs that could not be opened looks like a port that is missing.
	all, err := link.Exchange(ctx, job, own.offer, cmp.Or(limits.Probe(), err))
	if err != nil {
		return nil, err
	}
	locals, err := compareOffers(all, job.Rank)
	if err != nil {
		return nil, err
	}
	c := &Choice{Name: own.Name, job: job}
	if c.Name == TCP {
		if c.driver = tcp.New(job); job.Rank == 0 && own.why != "" {
			job.Log.Warn("using TCP between nodes, which is much slower than RDMA; set SHUNTER_TRANSPORT=tcp to accept that quietly", "reason", own.why)
		}
		return c, nil
	}
	if locals.Self == 0 {
		for _, warning := range own.scan.Warnings {
			job.Log.Warn(warning, "rank", job.Rank)
		}
	}
	c.driver, err = m.openDriver(job, own, locals)
	if c.DirectGPU, err = agreeOnGPU(ctx, job, c.driver, trial, withTCPHint(err)); err != nil {
		return nil, err
	}
	return c, nil
}

func (m machine) openDriver(job transport.Job, own proposal, locals nic.LocalRanks) (_ link.Driver, err error) {
	var ports []nic.Port
	if len(own.scan.Ports) > 0 {
		if ports, err = m.sysfs.Assign(own.scan.Ports, own.settings, locals, job.Rails); err != nil {
			return nil, err
		}
		ports = ports[:min(len(ports), transport.MaxRails)]
		job.Log.Debug("chose RDMA ports", "rank", job.Rank, "transport", own.Name, "gpu", job.GPU, "ports", nic.Names(ports))
	}
	if own.Name == Verbs {
		return m.newVerbs(ports, own.settings)
	}
	driver, err := m.newFabric(job, ports)
	if err != nil && len(ports) > 0 {
		err = fmt.Errorf("using %s (%s) through libfabric: %w", nic.Names(ports), own.Kind, err)
	}
	return driver, err
}

// Connect registers regions, links this rank to peers and tests every link in
// both directions. All ranks call it, and all succeed or all get an error. If a
// lists b as a peer, b must list a. All ranks give the same number of regions,
// whose sizes may differ. A Choice may be connected any number of times.
func (c *Choice) Connect(ctx context.Context, peers []int, regions []transport.Region) (transport.Endpoint, error) {
	ep, err := link.Connect(ctx, c.job, c.driver, peers, regions)
	if err != nil {
		return nil, fmt.Errorf("connecting over %s: %w", c.Name, err)
	}
	return ep, nil
}

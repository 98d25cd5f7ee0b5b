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
	"slices"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/fabric"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
	"github.com/shunter-ep/shunter/internal/network/transport/nic"
	"github.com/shunter-ep/shunter/internal/network/transport/tcp"
	"github.com/shunter-ep/shunter/internal/network/transport/verbs"
	"github.com/shunter-ep/shunter/internal/sys/limits"
	"github.com/shunter-ep/shunter/internal/sys/ncclenv"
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
	// WhyStaged says why DirectGPU is false although GPU memory was offered to an RDMA
	// transport. It is the same on all ranks.
	WhyStaged string
	// FarGPUs names the GPUs of this rank's host that are farther from their NICs than others. It is
	// set only on the host's first rank.
	FarGPUs string
	// Cores are those of the NUMA nodes of this rank's NICs, or nil if that is unknown.
	// The proxy and the host memory that the NICs use belong there.
	Cores []int

	job      transport.Job
	driver   link.Driver
	noDmabuf bool
}

// machine is what the choice depends on, apart from the job.
type machine struct {
	sysfs nic.Sysfs
	// id is shared by all ranks under one kernel, whatever their namespaces.
	id        string
	newVerbs  func([]nic.Port, nic.Settings) (link.Driver, error)
	newFabric func(transport.Job, []nic.Port) (link.Driver, error)
	// dataDirect is as verbs.DataDirectPath.
	dataDirect func(nic.Port) string
}

// Transport picks the job's transport. All ranks call it, and all get the same
// Name and DirectGPU, or all get an error. want is one of the names above, and
// empty means Auto. trial is a piece of GPU memory, made as the real regions
// would be, or nil on a rank that has none to offer.
func Transport(ctx context.Context, job transport.Job, want string, trial *transport.Region) (*Choice, error) {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // Without /proc there are no NICs to share.
	choice, err := machine{nic.Host, string(id), verbs.New, fabric.New, verbs.DataDirectPath}.choose(ctx, job, want, trial)
	if err != nil {
		return nil, fmt.Errorf("choosing a transport: %w", err)
	}
	return choice, nil
}

func (m machine) choose(ctx context.Context, job transport.Job, want string, trial *transport.Region) (*Choice, error) {
	if job.Getenv == nil {
		job.Getenv = ncclenv.Getenv(os.Getenv)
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
	c := &Choice{Name: own.Name, job: job, noDmabuf: own.settings.NoDmabuf}
	if c.Name == TCP {
		if c.driver = tcp.New(job); job.Rank == 0 && own.why != "" {
			job.Log.Warn("using TCP between nodes, which is much slower than RDMA; set SHUNTER_TRANSPORT=tcp to accept that quietly", "reason", own.why)
		}
		return c, nil
	}
	if own.Name == Verbs && trial != nil && trial.ExportForPCIe != nil && !own.settings.NoDataDirect && !own.settings.NoDmabuf {
		for i, p := range own.scan.Ports {
			if path := m.dataDirect(p); path != "" {
				m.sysfs.UseDataDirect(&own.scan.Ports[i], path)
			}
		}
	}
	if locals.Self == 0 {
		c.FarGPUs = m.sysfs.FarGPUs(own.scan.Ports, locals)
		for _, warning := range append(own.scan.Warnings, c.FarGPUs) {
			if warning != "" {
				job.Log.Warn(warning, "rank", job.Rank)
			}
		}
	}
	ports, err := m.openDriver(c, own, locals)
	result := trialResult{Offered: trial != nil}
	if err == nil && result.Offered {
		result.Error = m.sysfs.ForbidsGPUDirect(own.settings, job.GPU, ports)
		if result.Error == "" {
			if err := c.driver.TryGPU(c.allowed(*trial)); err != nil {
				result.Error = err.Error()
			}
		}
	}
	if err := c.agreeOnGPU(ctx, result, withTCPHint(err)); err != nil {
		return nil, err
	}
	return c, nil
}

// openDriver sets the choice's driver and cores, and returns this rank's ports.
func (m machine) openDriver(c *Choice, own proposal, locals nic.LocalRanks) (ports []nic.Port, err error) {
	job := c.job
	if len(own.scan.Ports) > 0 {
		if ports, err = m.sysfs.Assign(own.scan.Ports, own.settings, locals, job.Rails); err != nil {
			return nil, err
		}
		ports = ports[:min(len(ports), transport.MaxRails)]
		c.Cores = m.sysfs.Cores(ports)
		job.Log.Debug("chose RDMA ports", "rank", job.Rank, "transport", own.Name, "gpu", job.GPU, "ports", nic.Names(ports))
	}
	placed := placedDriver{cores: c.Cores}
	if own.Name == Verbs {
		placed.Driver, err = m.newVerbs(ports, own.settings)
	} else {
		placed.inGPUContext = job.InGPUContext
		err = placed.run(func() (err error) {
			placed.Driver, err = m.newFabric(job, ports)
			return err
		})
		if err != nil && len(ports) > 0 {
			err = fmt.Errorf("using %s (%s) through libfabric: %w", nic.Names(ports), own.Kind, err)
		}
	}
	c.driver = placed
	return ports, err
}

// allowed returns a region without its dma-bufs, if the settings forbid those.
func (c *Choice) allowed(r transport.Region) transport.Region {
	if c.noDmabuf {
		r.DmabufFD, r.ExportForPCIe = -1, nil
	}
	return r
}

// Connect registers regions, links this rank to peers and tests every link in
// both directions. All ranks call it, and all succeed or all get an error. If a
// lists b as a peer, b must list a. All ranks give the same number of regions,
// whose sizes may differ. A Choice may be connected any number of times.
func (c *Choice) Connect(ctx context.Context, peers []int, regions []transport.Region) (transport.Endpoint, error) {
	regions = slices.Clone(regions)
	for i, r := range regions {
		regions[i] = c.allowed(r)
	}
	ep, err := link.Connect(ctx, c.job, c.driver, peers, regions)
	if err != nil {
		return nil, fmt.Errorf("connecting over %s: %w", c.Name, err)
	}
	return ep, nil
}

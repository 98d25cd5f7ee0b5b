// Package choose sets up a transport in two collective phases. Transport decides
// which one the job uses and whether it reaches GPU memory. The caller then makes
// its regions to suit, and Connect links the ranks.
package choose

import (
	"context"
	"fmt"
	"log/slog"
	"os"

	"github.com/shunter-ep/shunter/internal/transport"
	"github.com/shunter-ep/shunter/internal/transport/link"
	"github.com/shunter-ep/shunter/internal/transport/tcp"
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
	// DirectGPU says that every rank that offered GPU memory could register it.
	// Otherwise Connect must be given host regions only.
	DirectGPU bool

	job    transport.Job
	driver link.Driver
}

// Transport picks the job's transport. All ranks call it, and all get the same
// Name and DirectGPU, or all get an error. want is one of the names above, and
// empty means Auto. trial is a piece of GPU memory, made as the real regions
// would be, or nil on a rank that has none to offer.
func Transport(ctx context.Context, job transport.Job, want string, trial *transport.Region) (*Choice, error) {
	if job.Getenv == nil {
		job.Getenv = os.Getenv
	}
	if job.Log == nil {
		job.Log = slog.New(slog.DiscardHandler)
	}
	var err error
	if _ = trial; want != "" && want != Auto && want != TCP {
		err = fmt.Errorf("the transport %q is not in this build", want)
	}
	if err := link.Agree(ctx, job, err); err != nil {
		return nil, err
	}
	return &Choice{Name: TCP, job: job, driver: tcp.New(job)}, nil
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

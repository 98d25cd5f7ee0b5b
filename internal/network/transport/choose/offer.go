package choose

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
	"github.com/shunter-ep/shunter/internal/network/transport/nic"
)

// offer is what a rank would use, as it tells the others.
type offer struct {
	Name string
	Kind nic.Kind
	// Reason explains Name, for when ranks differ.
	Reason string
	// Ranks with the same Site see the same ports of one machine, and share them.
	Site, GPU string
}

// proposal is an offer and what led to it.
type proposal struct {
	offer
	settings nic.Settings
	scan     nic.ScanResult
	// why is set if TCP is used although nobody asked for it by name.
	why string
}

func (m machine) propose(job transport.Job, want string) (p proposal, err error) {
	if want == "" {
		want = Auto
	}
	if !slices.Contains([]string{Auto, Verbs, Fabric, TCP}, want) {
		return p, fmt.Errorf("the transport %q is unknown; use auto, verbs, fabric or tcp", want)
	}
	if job.Rails < 0 || job.Rails > transport.MaxRails {
		return p, fmt.Errorf("%d rails are outside the range 0 to %d", job.Rails, transport.MaxRails)
	}
	p.offer = offer{Name: want, Reason: "it was asked for", GPU: job.GPU}
	if want == TCP || want == Fabric && !providerUsesRDMAPorts(job.Getenv("FI_PROVIDER")) {
		return p, nil
	}
	if p.settings, err = nic.ReadSettings(job.Getenv); err != nil {
		return p, err
	}
	if p.scan, err = m.sysfs.Scan(p.settings); err != nil {
		return p, withTCPHint(err)
	}
	ports := p.scan.Ports
	if len(ports) == 0 {
		switch want {
		case Verbs:
			return p, withTCPHint(fmt.Errorf("verbs was asked for, but %s", p.scan.Why))
		case Auto:
			p.Name, p.Reason, p.why = TCP, p.scan.Why, p.scan.Why
		}
		return p, nil
	}
	p.Kind, p.Site, p.Reason = ports[0].Kind, m.id+nic.Names(ports), fmt.Sprintf("it has the %s port %v", ports[0].Kind, ports[0])
	switch {
	case p.Kind == nic.EFA && want == Verbs:
		return p, fmt.Errorf("verbs was asked for, but %v is an EFA port, which needs SHUNTER_TRANSPORT=fabric", ports[0])
	case p.Kind == nic.EFA:
		p.Name = Fabric
	case want == Auto:
		p.Name = Verbs
	}
	return p, nil
}

// providerUsesRDMAPorts reports whether a value of FI_PROVIDER allows a provider
// whose devices package nic chooses.
func providerUsesRDMAPorts(value string) bool {
	value, exclude := strings.CutPrefix(value, "^")
	efa, verbs := strings.Contains(value, "efa"), strings.Contains(value, "verbs")
	if exclude {
		return !efa || !verbs
	}
	return value == "" || efa || verbs
}

func withTCPHint(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%w; to run without RDMA, set SHUNTER_TRANSPORT=tcp on every rank", err)
}

// lowest returns the first rank that has a message. A lost one has none.
func lowest(all [][]byte) int {
	return slices.IndexFunc(all, func(data []byte) bool { return data != nil })
}

// compareOffers checks that all ranks would use one network, and finds the ranks that
// share this one's ports. Every rank gets the same error or none.
func compareOffers(all [][]byte, rank int) (locals nic.LocalRanks, err error) {
	offers := make([]offer, len(all))
	first := lowest(all)
	for i, data := range all {
		if data == nil {
			continue
		}
		if err := json.Unmarshal(data, &offers[i]); err != nil {
			return locals, fmt.Errorf("rank %d described its network wrongly: %w", i, err)
		}
		if a, b := offers[first], offers[i]; a.Name != b.Name || a.Kind != b.Kind {
			return locals, withTCPHint(fmt.Errorf("rank %d would use %s (%s), but rank %d would use %s (%s); NCCL_IB_HCA selects among ports", first, a.Name, a.Reason, i, b.Name, b.Reason))
		}
	}
	for i, o := range offers {
		if i == rank {
			locals.Self = len(locals.GPUs)
		}
		if all[i] != nil && o.Site == offers[rank].Site {
			locals.GPUs = append(locals.GPUs, o.GPU)
		}
	}
	return locals, nil
}

// trialResult is how a rank fared with its piece of GPU memory.
type trialResult struct {
	Offered bool
	Error   string
}

// agreeOnGPU sets DirectGPU and WhyStaged from every rank's trial. A local error fails
// all ranks.
func (c *Choice) agreeOnGPU(ctx context.Context, own trialResult, local error) error {
	all, err := link.Exchange(ctx, c.job, own, local)
	if err != nil {
		return err
	}
	for rank, data := range all {
		if data == nil {
			continue
		}
		var result trialResult
		if err := json.Unmarshal(data, &result); err != nil {
			return fmt.Errorf("rank %d described its GPU memory wrongly: %w", rank, err)
		}
		if result.Error != "" {
			if c.job.Rank == lowest(all) {
				c.job.Log.Warn("GPUDirect is not used, so rows are staged in host memory", "rank", rank, "reason", result.Error)
			}
			c.DirectGPU, c.WhyStaged = false, fmt.Sprintf("on rank %d, %s", rank, result.Error)
			return nil
		}
		c.DirectGPU = c.DirectGPU || result.Offered
	}
	return nil
}

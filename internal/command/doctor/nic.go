package doctor

import (
	"fmt"
	"slices"
	"strings"

	"github.com/shunter-ep/shunter/internal/network/transport/choose"
	"github.com/shunter-ep/shunter/internal/network/transport/nic"
	"github.com/shunter-ep/shunter/internal/sys/netif"
)

const withoutRDMA = "SHUNTER_TRANSPORT=tcp does without RDMA."

// checkNICs reports whether the rank has an RDMA port to use. What it finds
// harms only a job of several nodes.
func (e *checker) checkNICs() (rdma bool) {
	// The route to the rendezvous is left to the join, which shows the address.
	if _, err := netif.Choose(e.getenv, ""); err != nil {
		e.warn("network", err.Error(), "Name an interface that is up on this host, or unset the variable.")
	}
	if e.settings.Transport == choose.TCP {
		e.note("nic", "SHUNTER_TRANSPORT is tcp, so no RDMA port was checked")
		return false
	}
	settings, err := nic.ReadSettings(e.getenv)
	if err != nil {
		e.warn("variables", err.Error(), "Correct or unset what is named, or a job of several nodes will not start.")
		return false
	}
	// Scan fails too if the ports cannot be listed.
	all, _ := e.sysfs.List(settings)
	scan, err := e.sysfs.Scan(settings)
	switch {
	case err != nil:
		e.warn("nic", err.Error(), "Bring a port up, or correct NCCL_IB_HCA, or a job of several nodes will not start. "+withoutRDMA)
	case len(scan.Ports) == 0:
		e.note("nic", scan.Why)
		e.own.WhyNoRDMA = e.hide(scan.Why)
	}
	for _, text := range scan.Warnings {
		// The others are about one port each, which checkPort reports.
		if !slices.ContainsFunc(all, func(p nic.Status) bool { return strings.HasPrefix(text, p.String()+" ") }) {
			e.warn("nic", text, "Bring that port up, or take it off the list.")
		}
	}
	fastest := 0.0
	for _, p := range scan.Ports {
		fastest = max(fastest, p.Gbps)
	}
	for _, p := range all {
		e.checkPort(p, fastest)
	}
	e.own.Alike["the number of usable RDMA ports"] = fmt.Sprint(len(scan.Ports))
	return len(scan.Ports) > 0
}

func (e *checker) checkPort(p nic.Status, fastest float64) {
	name := p.String()
	switch {
	case !p.Allowed:
		e.note("nic", name+" is left out by the variables")
		return
	case p.Slow:
		e.warn("nic", fmt.Sprintf("%s runs at %g Gb/s, but other ports at %g, so it is left out", name, p.Gbps, fastest),
			"Check its cable and its switch port. If it is for management or storage, nothing is wrong, and NCCL_IB_HCA=^="+name+" says so.")
		return
	case p.LeftOut != "":
		e.note("nic", name+" is left out, since "+p.LeftOut)
		return
	case p.Fault != nil:
		e.warn("nic", fmt.Sprintf("%s cannot be used: %v", name, p.Fault), "Repair it, or if it is spare, leave it out with NCCL_IB_HCA=^="+name+".")
		return
	}
	text := fmt.Sprintf("%s is active: %s at %g Gb/s", name, p.Kind, p.Gbps)
	if p.Kind == nic.RoCE {
		addr := p.GID.Addr.Unmap()
		text += fmt.Sprintf(", GID %d (%v, v%d)", p.GID.Index, addr, p.RoCEVersion)
		if p.RoCEVersion == 1 || addr.IsLinkLocalUnicast() {
			e.warn("nic", fmt.Sprintf("%s sends from GID %d, which is link-local or RoCE v1, and so crosses no router", name, p.GID.Index),
				"Give its interface an IPv4 address, and unset NCCL_IB_GID_INDEX so that the RoCE v2 entry is found.")
		}
	}
	e.note("nic", text)
	if p.Gbps < fastest {
		e.warn("nic", fmt.Sprintf("%s runs at %g Gb/s, but other ports at %g", name, p.Gbps, fastest),
			"Check its cable and its switch port. If it is for storage, leave it out with NCCL_IB_HCA=^="+name+".")
	}
	e.checkWidth("nic", p.Device, p.BusID)
}

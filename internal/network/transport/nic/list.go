package nic

import (
	"errors"
	"slices"
)

// Status is a port as an operator would see it.
type Status struct {
	Port
	// Allowed says that the settings do not leave the port out.
	Allowed bool
	// LeftOut says why a port that is allowed, and has no Fault, is not used: it belongs
	// to another container, to another network, or to a much slower NIC.
	LeftOut string
	// Slow is set if the reason is its speed, which may be a bad cable's doing.
	Slow bool
	// Fault says why it cannot be used, if it cannot.
	Fault error
	// RoCEVersion is that of its GID, or 0 on another kind of port.
	RoCEVersion int
	// BusID is its PCI address, or empty for a software device.
	BusID string
}

// List describes every port of the host, those that Scan leaves out included.
func (s Sysfs) List(settings Settings) ([]Status, error) {
	ports, err := s.scan()
	used, _ := s.Scan(settings) // Its error is that no port is used.
	list := make([]Status, len(ports))
	for i, p := range ports {
		if p.fault == nil {
			p.GID, p.fault = s.chooseGID(p, settings)
		}
		allowed := settings.filter.allows(p) && (settings.Disabled == "" || p.Kind == EFA)
		list[i] = Status{Port: p, Allowed: allowed, Fault: p.fault, BusID: p.place.address()}
		switch {
		case errors.Is(p.fault, errWithheld):
			list[i].Fault, list[i].LeftOut = nil, errWithheld.Error()
		case !allowed || p.fault != nil || len(used.Ports) == 0 || slices.ContainsFunc(used.Ports, p.same):
		case p.Kind != used.Ports[0].Kind:
			list[i].LeftOut = string(p.Kind) + " is not this host's main network"
		default:
			list[i].LeftOut, list[i].Slow = "it is less than half as fast as the host's other NICs", true
		}
		if p.fault == nil && p.Kind == RoCE {
			list[i].RoCEVersion = s.roceVersion(p, p.GID.Index)
		}
	}
	return list, err
}

package nic

// Status is a port as an operator would see it.
type Status struct {
	Port
	// Allowed says that the settings do not leave the port out.
	Allowed bool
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
	list := make([]Status, len(ports))
	for i, p := range ports {
		if p.fault == nil {
			p.GID, p.fault = s.chooseGID(p, settings)
		}
		allowed := settings.filter.allows(p) && (settings.Disabled == "" || p.Kind == EFA)
		list[i] = Status{Port: p, Allowed: allowed, Fault: p.fault, BusID: p.place.address()}
		if p.fault == nil && p.Kind == RoCE {
			list[i].RoCEVersion = s.roceVersion(p, p.GID.Index)
		}
	}
	return list, err
}

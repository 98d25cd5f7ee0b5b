package nic

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
)

// maxGIDs is the number of table entries that a queue pair can address.
const maxGIDs = 256

// GID is an entry of a port's address table.
type GID struct {
	Index int
	// Addr has 16 bytes. On RoCE, an IPv4 address is mapped into them.
	Addr netip.Addr
}

// FLID returns the floating LID in an InfiniBand GID, or 0. It is the LID to which a
// port in another subnet must send, so that a router forwards the packet.
func FLID(gid [16]byte) uint16 { return binary.BigEndian.Uint16(gid[4:]) }

// Subnet returns the part of an InfiniBand GID that tells subnets apart.
func Subnet(gid [16]byte) uint16 { return binary.BigEndian.Uint16(gid[6:]) }

// gid returns an entry, and whether it is filled. In a container, the entries of
// other network namespaces read as empty.
func (s Sysfs) gid(p Port, index int) (GID, bool) {
	addr, err := netip.ParseAddr(read(s.dir(p), "gids", strconv.Itoa(index)))
	return GID{index, addr}, err == nil && !addr.IsUnspecified() && addr != netip.MustParseAddr("fe80::")
}

func (s Sysfs) roceVersion(p Port, index int) int {
	if strings.HasSuffix(read(s.dir(p), "gid_attrs/types", strconv.Itoa(index)), "v2") {
		return 2
	}
	return 1
}

// chooseGID follows NCCL. InfiniBand uses the entry that has a FLID, if the subnet manager
// has made one, and otherwise entry 0. RoCE uses the entry that the settings name, or else
// searches.
func (s Sysfs) chooseGID(p Port, settings Settings) (GID, error) {
	switch {
	case p.Kind == EFA:
		return GID{}, nil
	case p.Kind == InfiniBand:
		if g, ok := s.gid(p, settings.flidIndex); ok && FLID(g.Addr.As16()) != 0 {
			return g, nil
		}
		if g, ok := s.gid(p, 0); ok {
			return g, nil
		}
		return GID{}, errors.New("it has no GID; check the subnet manager")
	case settings.gidIndex.source == "":
		return s.searchGID(p, settings)
	}
	if g, ok := s.gid(p, settings.gidIndex.value); ok {
		return g, nil
	}
	return GID{}, fmt.Errorf("%s names an empty GID entry; unset it to have one chosen", settings.gidIndex.source)
}

// searchGID takes the first routable entry of the wanted family, range and RoCE
// version. Unless the settings insist, it then gives up the version, and at last
// takes any entry.
func (s Sysfs) searchGID(p Port, settings Settings) (GID, error) {
	var otherVersion, anyEntry []GID
	for index := range maxGIDs {
		g, ok := s.gid(p, index)
		if !ok {
			continue
		}
		anyEntry = append(anyEntry, g)
		addr := g.Addr.Unmap()
		if addr.Is6() != settings.ipv6 || addr.Is6() && addr.IsLinkLocalUnicast() ||
			settings.addrRange.IsValid() && !settings.addrRange.Contains(addr) {
			continue
		}
		if s.roceVersion(p, index) == settings.roceVersion.value {
			return g, nil
		}
		otherVersion = append(otherVersion, g)
	}
	switch {
	case len(otherVersion) > 0 && settings.roceVersion.source == "":
		return otherVersion[0], nil
	case len(settings.gidDemands) > 0:
		return GID{}, fmt.Errorf("none of its %d GIDs fits %s", len(anyEntry), strings.Join(settings.gidDemands, " and "))
	case len(anyEntry) == 0:
		return GID{}, errors.New("it has no GID; give its network interface an IP address")
	}
	return anyEntry[0], nil
}

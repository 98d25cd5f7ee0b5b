//go:build !(fabric && cgo && linux)

package fabric

import (
	"errors"

	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/link"
	"github.com/shunter-ep/shunter/internal/network/transport/nic"
)

// Built says whether this build can use libfabric.
const Built = false

// New explains how to get a build that has libfabric.
func New(transport.Job, []nic.Port) (link.Driver, error) {
	return nil, errors.New("this build has no libfabric support: on Linux, install its headers (on Debian, libfabric-dev; for EFA, AWS's installer) and then install the Python package again, or build with CGO_ENABLED=1 and `-tags fabric`")
}

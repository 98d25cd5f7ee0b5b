package engine

import (
	"time"

	"github.com/shunter-ep/shunter/internal/diagnosis"
	"github.com/shunter-ep/shunter/internal/layout"
	"github.com/shunter-ep/shunter/internal/round"
)

// Testify returns the testimony of a rank that has tables but no Group, as the
// ranks of the simulation do.
func Testify(tables *layout.Group, t *round.Topology, first layout.Round, timeout time.Duration) diagnosis.Testimony {
	g := &Group{
		settings: Settings{Timeout: timeout}, first: first, tables: *tables,
		peers: tables.Peers.Slice(int(tables.Ranks)), members: tables.Members.Slice(int(tables.NodeSize)), links: tables.Links.Slice(int(tables.LinkCount)),
	}
	g.scheduler.Topology = t
	return g.testify()
}

package engine

import (
	"context"
	"errors"
)

// network is the rank's way to other nodes. It is nil on a single node.
type network struct{}

// chooseNetwork is collective, and settles whether rows are staged.
func (g *Group) chooseNetwork(context.Context) error {
	if g.scheduler.Nodes() > 1 {
		return errors.New("the ranks must all be on one node")
	}
	return nil
}

// connect is collective, and links the rank to other nodes.
func (g *Group) connect(context.Context) error { return nil }

func (n *network) rung()                       {}
func (n *network) failure() error              { return nil }
func (n *network) close(context.Context) error { return nil }

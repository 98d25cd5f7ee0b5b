package cluster

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/shunter-ep/shunter/internal/protocol/membership"
)

// An invitation lets a new process find a running group.
type invitation struct {
	Size  int
	Key   groupKey
	Doors []membership.Contact
}

const (
	invitationPrefix = "shunter1-"
	// invitedDoors is how many an invitation lists. One must still be open.
	invitedDoors = 16
)

// Invitation returns the text with which a new process can take a lost rank's
// place, as Config.Invitation. It must be kept as secret as the job's secret.
func (m *Member) Invitation() string {
	v := m.door.current()
	doors := slices.DeleteFunc(v.Contacts(), func(c membership.Contact) bool { return !v.Has(c.Rank) })
	// Doors from all over the group outlast the loss of a node.
	var some []membership.Contact
	for i := range min(len(doors), invitedDoors) {
		some = append(some, doors[i*len(doors)/min(len(doors), invitedDoors)])
	}
	return invitationPrefix + base64.RawURLEncoding.EncodeToString(jsonFrame(0, invitation{m.Size(), m.door.key, some}).body)
}

// InvitedSize returns the number of ranks of the group that an invitation is for.
func InvitedSize(text string) (int, error) {
	i, err := parseInvitation(text)
	return i.Size, err
}

func parseInvitation(text string) (i invitation, err error) {
	encoded, ours := strings.CutPrefix(strings.TrimSpace(text), invitationPrefix)
	body, err := base64.RawURLEncoding.DecodeString(encoded)
	if !ours || err != nil || json.Unmarshal(body, &i) != nil || len(i.Doors) == 0 {
		return invitation{}, errors.New("the invitation is not whole, or is not one that this version gave out")
	}
	return i, nil
}

// accept joins the group that has invited this process.
func accept(ctx context.Context, cfg Config) (*Member, error) {
	i, err := parseInvitation(cfg.Invitation)
	if err != nil {
		return nil, err
	}
	if i.Size != cfg.Size {
		return nil, fmt.Errorf("the invitation is for a group of %d ranks, not of %d", i.Size, cfg.Size)
	}
	c := &candidacy{cfg: cfg, door: newDoor(cfg, i.Key)}
	c.door.use(func(now time.Duration) { c.Candidate = c.door.node.Join(now, cfg.Timeout, i.Doors) })
	m, err := c.run(ctx)
	if err != nil {
		c.door.close()
	}
	return m, err
}

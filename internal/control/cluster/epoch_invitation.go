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
	Size     int
	Key      groupKey
	Contacts []membership.Contact
}

const (
	invitationPrefix = "shunter2-"
	// invitedContacts is how many ranks an invitation lists. At least one of them must still
	// be running when the invitation is used.
	invitedContacts = 16
)

// Invitation returns the text with which a new process can take a lost rank's
// place, as Config.Invitation. It must be kept as secret as the job's secret.
func (m *Member) Invitation() string {
	v := m.listener.current()
	addresses := slices.DeleteFunc(v.Contacts(), func(c membership.Contact) bool { return !v.Has(c.Rank) })
	// The contacts are spread over the group, so that some outlast the loss of a node.
	var some []membership.Contact
	for i := range min(len(addresses), invitedContacts) {
		some = append(some, addresses[i*len(addresses)/min(len(addresses), invitedContacts)])
	}
	return invitationPrefix + base64.RawURLEncoding.EncodeToString(jsonFrame(0, invitation{m.Size(), m.listener.key, some}).Body)
}

// InvitedSize returns the number of ranks of the group that an invitation is for.
func InvitedSize(text string) (int, error) {
	i, err := parseInvitation(text)
	return i.Size, err
}

func parseInvitation(text string) (i invitation, err error) {
	encoded, ours := strings.CutPrefix(strings.TrimSpace(text), invitationPrefix)
	body, err := base64.RawURLEncoding.DecodeString(encoded)
	if !ours || err != nil || json.Unmarshal(body, &i) != nil || len(i.Contacts) == 0 {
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
	c := &viewChange{cfg: cfg, listener: newListener(cfg, i.Key)}
	c.listener.use(func(now time.Duration) { c.Candidate = c.listener.node.Join(now, cfg.Timeout, i.Contacts) })
	m, err := c.run(ctx)
	if err != nil {
		c.listener.close()
	}
	return m, err
}

package cluster

import (
	"fmt"
	"os"
	"strings"

	"github.com/shunter-ep/shunter/internal/protocol/membership"
)

// hostNames holds the host of each rank, or nothing where it is not yet known.
type hostNames []string

func hostName() string {
	name, err := os.Hostname()
	if err != nil {
		return "an unnamed host"
	}
	return name
}

func (h hostNames) one(rank int) string { return membership.Hosts(h).One(rank) }

func (h hostNames) many(ranks []int) string { return membership.Hosts(h).Many(ranks) }

// errorText returns the message of err in a form fit to send: bounded, and empty
// only if err is nil.
func errorText(err error) string {
	const most = 8 << 10
	if err == nil {
		return ""
	}
	switch text := err.Error(); {
	case text == "":
		return "an error without a message"
	case len(text) > most:
		return strings.ToValidUTF8(text[:most], "") + "..."
	default:
		return text
	}
}

// firstFailure returns an error that names the lowest rank whose text is not
// empty, or nil. If that rank is self, the error wraps own.
func firstFailure[T string | []byte](hosts hostNames, texts []T, self int, own error) error {
	for rank, text := range texts {
		switch {
		case len(text) == 0:
		case rank == self && own != nil:
			return &CallError{[]int{rank}, fmt.Errorf("%s: %w", hosts.one(rank), own)}
		default:
			return &CallError{[]int{rank}, fmt.Errorf("%s: %s", hosts.one(rank), text)}
		}
	}
	return nil
}

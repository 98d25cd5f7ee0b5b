package cluster

import (
	"fmt"
	"os"
	"strings"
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

// one names a rank and its host.
func (h hostNames) one(rank int) string {
	if h[rank] == "" {
		return fmt.Sprintf("rank %d", rank)
	}
	return fmt.Sprintf("rank %d on %s", rank, h[rank])
}

// many names ranks, cutting a long list short.
func (h hostNames) many(ranks []int) string {
	const most = 16
	var names []string
	for _, rank := range ranks[:min(len(ranks), most)] {
		names = append(names, h.one(rank))
	}
	if len(ranks) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(names, ", "), len(ranks)-most)
	}
	return strings.Join(names, ", ")
}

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
			return fmt.Errorf("%s: %w", hosts.one(rank), own)
		default:
			return fmt.Errorf("%s: %s", hosts.one(rank), text)
		}
	}
	return nil
}

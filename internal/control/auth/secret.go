// Package auth lets the two ends of a connection prove to each other that they
// know the job's secret, without sending it. It keeps strangers out of a group.
// It neither encrypts nor signs what follows the handshake.
package auth

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"log/slog"
	"unique"
)

// Secret is the key that the ranks of a job share. Secrets can be compared with
// ==. The zero Secret is a valid key that everybody knows.
type Secret struct {
	// The key is behind a pointer to a string, which fmt never follows, so it
	// stays hidden even in an unexported field of a struct that is printed.
	key unique.Handle[string]
}

// ParseSecret derives a secret from text. Equal texts give equal secrets, and
// the empty text gives the zero Secret.
func ParseSecret(text string) Secret {
	if text == "" {
		return Secret{}
	}
	return Secret{}.Derive(text)
}

// Derive returns another secret, which only those who know both s and label
// can compute.
func (s Secret) Derive(label string) Secret {
	return Secret{unique.Make(string(s.mac("shunter derive", label)))}
}

// mac signs parts. Each is prefixed with its length, so that no two lists of
// parts sign alike.
func (s Secret) mac(parts ...string) []byte {
	var key []byte
	if s != (Secret{}) {
		key = []byte(s.key.Value())
	}
	h := hmac.New(sha256.New, key)
	for _, p := range parts {
		h.Write(append(binary.BigEndian.AppendUint64(nil, uint64(len(p))), p...))
	}
	return h.Sum(nil)
}

const hidden = "[secret]"

// String returns a placeholder, never the key.
func (Secret) String() string { return hidden }

// GoString returns a placeholder, never the key.
func (Secret) GoString() string { return hidden }

// LogValue returns a placeholder, never the key.
func (Secret) LogValue() slog.Value { return slog.StringValue(hidden) }

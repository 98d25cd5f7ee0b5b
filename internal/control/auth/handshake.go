package auth

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net"

	"github.com/shunter-ep/shunter/internal/sys/limits"
)

// The handshake has four messages of fixed size:
//
//	dialer   -> acceptor   magic, nonce
//	acceptor -> dialer     magic, nonce
//	dialer   -> acceptor   HMAC("dial", purpose, both challenges)
//	acceptor -> dialer     HMAC("accept", purpose, both challenges), or zeros
//
// The dialer proves itself first, so a stranger who connects to a listener gets
// nothing against which to test guesses.
const (
	magic      = "shunter1"
	nonceBytes = 32
	proofBytes = sha256.Size
)

var (
	// ErrSecret means that the peer has another secret or another purpose.
	ErrSecret = errors.New("the peer has a different secret: give every rank the same SHUNTER_SECRET")
	// ErrProtocol means that the peer does not speak this handshake.
	ErrProtocol = errors.New("the peer is not a Shunter rank")
)

// Dial runs the handshake on the side that opened conn. It returns nil if the
// peer called Accept with the same secret and purpose. The caller bounds it by
// setting a deadline on conn, and closes conn after an error. It reads nothing
// beyond the handshake.
func Dial(conn net.Conn, s Secret, purpose string) error {
	mine := newChallenge()
	if err := send(conn, mine); err != nil {
		return err
	}
	theirs, err := readChallenge(conn)
	if err != nil {
		return err
	}
	if err := send(conn, s.mac("dial", purpose, string(mine), string(theirs))); err != nil {
		return err
	}
	return checkProof(conn, s.mac("accept", purpose, string(mine), string(theirs)))
}

// Accept is the counterpart of Dial, for the side that accepted conn.
func Accept(conn net.Conn, s Secret, purpose string) error {
	theirs, err := readChallenge(conn)
	if err != nil {
		return err
	}
	mine := newChallenge()
	if err := send(conn, mine); err != nil {
		return err
	}
	if err := checkProof(conn, s.mac("dial", purpose, string(theirs), string(mine))); err != nil {
		if errors.Is(err, ErrSecret) {
			// The zeros let the dialer tell a wrong secret from a broken link.
			_ = send(conn, make([]byte, proofBytes))
		}
		return err
	}
	return send(conn, s.mac("accept", purpose, string(theirs), string(mine)))
}

func newChallenge() []byte {
	c := make([]byte, len(magic)+nonceBytes)
	copy(c, magic)
	_, _ = rand.Read(c[len(magic):]) // It is documented never to fail.
	return c
}

func readChallenge(conn net.Conn) ([]byte, error) {
	c := make([]byte, len(magic)+nonceBytes)
	if err := receive(conn, c[:len(magic)]); err != nil {
		return nil, err
	}
	switch string(c[:len(magic)]) {
	case magic:
		return c, receive(conn, c[len(magic):])
	case limits.NoticePrefix:
		return nil, limits.ReadNotice(conn)
	}
	return nil, ErrProtocol
}

func checkProof(conn net.Conn, want []byte) error {
	got := make([]byte, proofBytes)
	if err := receive(conn, got); err != nil {
		return err
	}
	if !hmac.Equal(got, want) {
		return ErrSecret
	}
	return nil
}

func send(conn net.Conn, b []byte) error {
	if _, err := conn.Write(b); err != nil {
		return fmt.Errorf("handshake: %w", err)
	}
	return nil
}

func receive(conn net.Conn, b []byte) error {
	if _, err := io.ReadFull(conn, b); err != nil {
		return fmt.Errorf("handshake: %w", err)
	}
	return nil
}

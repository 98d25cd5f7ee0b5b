package auth

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"strings"
	"testing"
	"time"
)

// tap records what is written to a connection.
type tap struct {
	net.Conn
	sent bytes.Buffer
}

func (t *tap) Write(b []byte) (int, error) {
	t.sent.Write(b)
	return t.Conn.Write(b)
}

type outcome struct {
	err  error
	sent []byte
}

func shake(dialer, acceptor Secret, dialFor, acceptFor string) (dialed, accepted outcome) {
	a, b := net.Pipe()
	run := func(side func(net.Conn, Secret, string) error, conn net.Conn, s Secret, purpose string) outcome {
		defer conn.Close()
		t := &tap{Conn: conn}
		err := side(t, s, purpose)
		return outcome{err, t.sent.Bytes()}
	}
	done := make(chan outcome)
	go func() { done <- run(Accept, b, acceptor, acceptFor) }()
	return run(Dial, a, dialer, dialFor), <-done
}

func TestHandshake(t *testing.T) {
	job := ParseSecret("job")
	for name, c := range map[string]struct {
		dialer, acceptor Secret
		purpose          string
		want             error
	}{
		"same text":     {job, ParseSecret("job"), "data", nil},
		"no secret":     {Secret{}, ParseSecret(""), "data", nil},
		"other text":    {job, ParseSecret("jab"), "data", ErrSecret},
		"one has none":  {Secret{}, job, "data", ErrSecret},
		"derived":       {job.Derive("a"), job, "data", ErrSecret},
		"other label":   {job.Derive("a"), job.Derive("b"), "data", ErrSecret},
		"other purpose": {job, job, "control", ErrSecret},
	} {
		dialed, accepted := shake(c.dialer, c.acceptor, "data", c.purpose)
		if !errors.Is(dialed.err, c.want) || !errors.Is(accepted.err, c.want) {
			t.Errorf("%s: got %v and %v, want %v", name, dialed.err, accepted.err, c.want)
		}
		if proof := accepted.sent[len(magic)+nonceBytes:]; c.want != nil && !bytes.Equal(proof, make([]byte, proofBytes)) {
			t.Errorf("%s: the acceptor gave a stranger its proof", name)
		}
	}
}

func TestSecretIsNeitherSentNorPrinted(t *testing.T) {
	s := ParseSecret("correct horse")
	dialed, accepted := shake(s, s, "data", "data")
	out := bytes.NewBuffer(append(dialed.sent, accepted.sent...))
	nested := struct{ Open, closed Secret }{s, s}
	slog.New(slog.NewJSONHandler(out, nil)).Info("", "secret", s, "nested", nested)
	forms := []string{"%v", "%+v", "%#v", "%s", "%q", "%x", "%d"}
	for _, form := range forms {
		fmt.Fprintf(out, form+form, s, nested)
	}
	for _, form := range forms {
		for _, leak := range []any{"correct horse", s.key.Value(), []byte(s.key.Value())} {
			if strings.Contains(out.String(), fmt.Sprintf(form, leak)) {
				t.Errorf("the secret appears as %s", form)
			}
		}
	}
}

func TestDeadlineEndsASilentHandshake(t *testing.T) {
	for _, side := range []func(net.Conn, Secret, string) error{Dial, Accept} {
		conn, silent := net.Pipe()
		if err := conn.SetDeadline(time.Now().Add(5 * time.Millisecond)); err != nil {
			t.Fatal(err)
		}
		if err := side(conn, ParseSecret("another job"), "data"); !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("got %v", err)
		}
		silent.Close()
	}
}

// recording is a peer that sends fixed bytes, whatever it is told.
type recording struct {
	net.Conn
	in io.Reader
}

func (r recording) Read(b []byte) (int, error) { return r.in.Read(b) }

func (recording) Write(b []byte) (int, error) { return len(b), nil }

// FuzzHandshake shows that no fixed bytes get in, a recorded handshake included.
func FuzzHandshake(f *testing.F) {
	s := ParseSecret("job")
	dialed, accepted := shake(s, s, "data", "data")
	f.Add(dialed.sent)
	f.Add(accepted.sent)
	f.Add([]byte(magic))
	f.Add([]byte("GET / HTTP/1.1\r\n"))
	f.Fuzz(func(t *testing.T, data []byte) {
		stranger := len(data) >= len(magic) && !bytes.HasPrefix(data, []byte(magic))
		for _, side := range []func(net.Conn, Secret, string) error{Dial, Accept} {
			if err := side(recording{in: bytes.NewReader(data)}, s, "data"); err == nil || errors.Is(err, ErrProtocol) != stranger {
				t.Errorf("got %v", err)
			}
		}
	})
}

package fdpass

import (
	"bytes"
	"errors"
	"net"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/control/frame"
)

// FuzzFiles gives a fetch any reply that carries no descriptor.
func FuzzFiles(f *testing.F) {
	f.Add(frame.Frame{Kind: frame.Files}.AppendTo(nil))
	f.Add(append(frame.Frame{Kind: frame.Files, Number: 2}.AppendTo(nil), 0))
	f.Add(frame.Frame{Kind: frame.Files, Number: 1 << 63}.AppendTo(nil))
	f.Add(frame.Frame{Kind: frame.Refusal, Body: []byte("no")}.AppendTo(nil))
	f.Fuzz(func(t *testing.T, reply []byte) {
		fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
		must(t, err)
		ours, theirs := os.NewFile(uintptr(fds[0]), "ours"), os.NewFile(uintptr(fds[1]), "theirs")
		conn, err := net.FileConn(ours)
		must(t, err, ours.Close())
		defer conn.Close()
		_, err = theirs.Write(reply[:min(len(reply), 4096)])
		must(t, err, theirs.Close())
		files, err := receiveFiles(conn.(*net.UnixConn))
		if announced, _ := frame.Read(bytes.NewReader(reply), 1); len(files) > 0 || err == nil && announced.Number != 0 {
			t.Errorf("got %d files and error %v for %+v", len(files), err, announced)
		}
	})
}

func must(t testing.TB, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

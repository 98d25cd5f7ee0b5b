// Package limits recognises the errors that mean that a process has run out of
// descriptors, ports or memory, and gives them the limit and the cure. Such an error
// says nothing about the network, and is never a sign that a peer has died.
package limits

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"
)

// shortage is an error with its explanation.
type shortage struct {
	err         error
	explanation string
	remote      bool
}

func (s *shortage) Error() string { return s.err.Error() + ": " + s.explanation }

func (s *shortage) Unwrap() error { return s.err }

// Explain adds the limit and the cure to the error of a system call that lacked a
// resource. It returns any other error, and nil, as it is.
func Explain(err error) error {
	errno, ok := errors.AsType[syscall.Errno](err)
	if !ok || Exhausted(err) {
		return err
	}
	var explanation string
	switch errno {
	case unix.EMFILE, unix.ETOOMANYREFS:
		explanation = "the process " + lacksDescriptors(current(unix.RLIMIT_NOFILE))
	case unix.ENFILE:
		explanation = "the host has run out of file descriptors; raise the limit with `sysctl fs.file-max`"
	case unix.ENOBUFS:
		explanation = "the host has run out of memory for sockets; free some, or raise the limit with `sysctl net.ipv4.tcp_mem`"
	case unix.ENOMEM:
		explanation = "the host has run out of memory, or the process of mappings; free some, or raise the limit with `sysctl vm.max_map_count`"
		if limit := current(unix.RLIMIT_AS); limit != unix.RLIM_INFINITY {
			explanation = fmt.Sprintf("the process may map only %s; raise the limit with `ulimit -v`", humanize.IBytes(limit))
		}
	default:
		return err
	}
	return &shortage{err: err, explanation: explanation}
}

// Ports explains an error that the caller knows to mean that no local port was free.
func Ports(err error) error {
	return &shortage{err: err, explanation: "the host has run out of ports; widen their range with `sysctl net.ipv4.ip_local_port_range`"}
}

// Exhausted reports whether err has been explained as a shortage, of this process or of a peer.
func Exhausted(err error) bool {
	_, ok := errors.AsType[*shortage](err)
	return ok
}

// Remote reports whether err is the shortage of a peer, which is therefore alive.
func Remote(err error) bool {
	s, ok := errors.AsType[*shortage](err)
	return ok && s.remote
}

// Advise adds advice to an error, unless that is a shortage and so has its own.
func Advise(err error, advice string) error {
	if err = Explain(err); Exhausted(err) {
		return err
	}
	return fmt.Errorf("%w; %s", err, advice)
}

// NoticePrefix begins what a listener without descriptors sends in place of a handshake.
const NoticePrefix = "shunter!"

// Notice returns that message. The rest of it is the limit, and never text, since
// the sender has proved nothing.
func Notice() []byte {
	return binary.BigEndian.AppendUint64([]byte(NoticePrefix), current(unix.RLIMIT_NOFILE))
}

// ReadNotice reads what follows NoticePrefix, and returns the peer's shortage.
func ReadNotice(r io.Reader) error {
	var limit uint64
	if err := binary.Read(r, binary.BigEndian, &limit); err != nil {
		return err
	}
	return &shortage{err: errors.New("the peer could not take the connection"), explanation: "it " + lacksDescriptors(limit), remote: true}
}

func lacksDescriptors(limit uint64) string {
	return fmt.Sprintf("has run out of file descriptors, of which it may have %d; raise the limit with `ulimit -n`, or a container's with `--ulimit nofile`", limit)
}

func current(resource int) uint64 {
	var limit unix.Rlimit
	_ = unix.Getrlimit(resource, &limit) // It fails only for an unknown resource.
	return limit.Cur
}

// Probe returns the shortage if the process cannot open one more descriptor. It is for
// the failure of a library that hides the cause.
func Probe() error {
	file, err := os.Open(os.DevNull)
	if err == nil {
		return file.Close()
	}
	if err = Explain(err); Exhausted(err) {
		return err
	}
	return nil
}

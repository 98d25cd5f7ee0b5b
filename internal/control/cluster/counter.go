package cluster

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/shunter-ep/shunter/internal/control/auth"
	"github.com/shunter-ep/shunter/internal/sys/limits"
	"github.com/shunter-ep/shunter/internal/sys/nofork"
)

// A counter is the Unix socket at which a rank hands out descriptors. It serves
// only processes of the same user that prove the group's secret. Reaching
// another rank's counter is what shows that the two can share memory.
type counter struct {
	secret  auth.Secret
	offered func(number uint64) ([]*os.File, error)
	name    string
	server  *server
	peers   []string // The name of every rank's counter.
}

const counterPurpose = "descriptors"

var errOtherUser = errors.New("the peer runs as another user")

func openCounter(secret auth.Secret, offered func(uint64) ([]*os.File, error)) (*counter, error) {
	name, err := newSocketName()
	if err != nil {
		return nil, err
	}
	listener, err := nofork.Listen("unix", name)
	if err != nil {
		return nil, errors.Join(err, removeSocketName(name))
	}
	c := &counter{secret: secret, offered: offered, name: name}
	c.server = serve(listener, func(_ context.Context, conn net.Conn) { _ = c.answer(conn.(*net.UnixConn)) })
	return c, nil
}

func (c *counter) close() error {
	c.server.close()
	return removeSocketName(c.name)
}

// answer serves one request. The peer learns of a failure by the connection's end.
func (c *counter) answer(conn *net.UnixConn) error {
	if err := checkUser(conn); err != nil {
		return err
	}
	if err := auth.Accept(conn, c.secret, counterPurpose); err != nil {
		return err
	}
	request, err := readFrame(conn, 1)
	if err != nil {
		return err
	}
	if request.kind != frameFetch {
		return request.unexpected()
	}
	files, err := c.offered(request.number)
	if err != nil {
		return writeFrame(conn, frame{kind: frameRefusal, body: []byte(errorText(err))})
	}
	if err := writeFrame(conn, frame{kind: frameFiles, number: uint64(len(files))}); err != nil {
		return err
	}
	for _, file := range files {
		err := withFD(file, func(fd int) error {
			_, _, err := conn.WriteMsgUnix([]byte{0}, unix.UnixRights(fd), nil)
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *counter) dial(ctx context.Context, rank int) (*net.UnixConn, error) {
	for {
		conn, err := dial(ctx, "unix", c.peers[rank], func(conn net.Conn) error {
			if err := checkUser(conn.(*net.UnixConn)); err != nil {
				return err
			}
			return auth.Dial(conn, c.secret, counterPurpose)
		})
		if err == nil {
			return conn.(*net.UnixConn), nil
		}
		// A full backlog fails a Unix connection at once.
		if !errors.Is(err, syscall.EAGAIN) || !sleep(ctx, retryPause) {
			return nil, err
		}
	}
}

// reaches reports whether rank's counter serves this process. Any doubt is an
// error, since a wrong no would silently send the node's rows over the network.
func (c *counter) reaches(ctx context.Context, rank int) (bool, error) {
	conn, err := c.dial(ctx, rank)
	switch {
	case err == nil:
		return true, conn.Close()
	case errors.Is(err, syscall.ECONNREFUSED), errors.Is(err, errOtherUser),
		errors.Is(err, fs.ErrNotExist), errors.Is(err, fs.ErrPermission):
		return false, nil
	default:
		return false, err
	}
}

// fetch returns the files that rank offers in a round. The caller closes them,
// even after an error.
func (c *counter) fetch(ctx context.Context, rank int, number uint64) (files []*os.File, err error) {
	conn, err := c.dial(ctx, rank)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	err = during(ctx, conn, func() error {
		if err := writeFrame(conn, frame{kind: frameFetch, number: number}); err != nil {
			return err
		}
		files, err = receiveFiles(conn)
		return err
	})
	return files, err
}

func receiveFiles(conn *net.UnixConn) (files []*os.File, err error) {
	reply, err := readFrame(conn, 1)
	switch {
	case err != nil:
		return nil, err
	case reply.kind == frameRefusal:
		return nil, errors.New(string(reply.body))
	case reply.kind != frameFiles || reply.number > maxFiles:
		return nil, reply.unexpected()
	}
	control := make([]byte, unix.CmsgSpace(4))
	for i := range int(reply.number) {
		var n, controlBytes int
		nofork.AwaitInput(conn)
		nofork.Do(func() {
			n, controlBytes, _, _, err = conn.ReadMsgUnix(make([]byte, 1), control)
			messages, _ := unix.ParseSocketControlMessage(control[:controlBytes])
			for _, message := range messages {
				fds, _ := unix.ParseUnixRights(&message)
				for _, fd := range fds {
					nofork.Mark(fd, nil)
					files = append(files, os.NewFile(uintptr(fd), "shunter-shared"))
				}
			}
		})
		if err != nil || n == 0 {
			return files, errors.Join(fmt.Errorf("it could not send descriptor %d of %d, which may be closed", i, reply.number), err)
		}
		// The kernel drops a descriptor for which the receiver has no room.
		if len(files) != i+1 {
			return files, limits.Explain(fmt.Errorf("descriptor %d of %d did not arrive: %w", i, reply.number, syscall.EMFILE))
		}
	}
	return files, nil
}

func checkUser(conn *net.UnixConn) error {
	return withFD(conn, func(fd int) error {
		uid, err := peerUID(fd)
		if err == nil && uid != os.Geteuid() {
			return fmt.Errorf("%w: its uid is %d, not %d", errOtherUser, uid, os.Geteuid())
		}
		return err
	})
}

// withFD runs f with the descriptor of c, which stays open meanwhile.
func withFD(c syscall.Conn, f func(fd int) error) error {
	raw, err := c.SyscallConn()
	if err != nil {
		return err
	}
	if closed := raw.Control(func(fd uintptr) { err = f(int(fd)) }); closed != nil {
		return closed
	}
	return err
}

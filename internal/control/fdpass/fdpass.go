// Package fdpass passes file descriptors between the processes of one host. A server
// serves only processes of its own user that prove the group's secret. So two ranks
// can share memory exactly if one reaches the other's server.
package fdpass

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
	"github.com/shunter-ep/shunter/internal/control/frame"
	"github.com/shunter-ep/shunter/internal/control/socket"
	"github.com/shunter-ep/shunter/internal/sys/limits"
	"github.com/shunter-ep/shunter/internal/sys/nofork"
)

// Server is the Unix socket at which a rank hands out descriptors, and from which it
// fetches those of others.
type Server struct {
	secret  auth.Secret
	offered func(number uint64) ([]*os.File, error)
	server  *socket.Server
}

const (
	// Purpose is what the handshake of a connection proves.
	Purpose = "descriptors"
	// MaxFiles bounds the descriptors of one fetch.
	MaxFiles = 1024
)

// Listen starts a server. offered returns the files that a peer asks for by number.
func Listen(secret auth.Secret, offered func(uint64) ([]*os.File, error)) (*Server, error) {
	listener, err := socket.ListenUnix()
	if err != nil {
		return nil, err
	}
	s := &Server{secret: secret, offered: offered}
	s.server = socket.Serve(listener, func(_ context.Context, conn net.Conn) { _ = s.answer(conn.(*net.UnixConn)) })
	return s, nil
}

// Name returns the name by which other processes dial the server.
func (s *Server) Name() string { return s.server.Listener.Addr().String() }

// Close stops the server, and removes its name.
func (s *Server) Close() error { return s.server.Close() }

// answer serves one request. The peer learns of a failure by the connection's end.
func (s *Server) answer(conn *net.UnixConn) error {
	if err := socket.CheckUser(conn); err != nil {
		return err
	}
	if err := auth.Accept(conn, s.secret, Purpose); err != nil {
		return err
	}
	request, err := frame.Read(conn, 1)
	if err != nil {
		return err
	}
	if request.Kind != frame.Fetch {
		return request.Unexpected()
	}
	files, err := s.offered(request.Number)
	if err != nil {
		return frame.Write(conn, frame.Frame{Kind: frame.Refusal, Body: []byte(err.Error())})
	}
	if err := frame.Write(conn, frame.Frame{Kind: frame.Files, Number: uint64(len(files))}); err != nil {
		return err
	}
	for _, file := range files {
		err := socket.WithFD(file, func(fd int) error {
			_, _, err := conn.WriteMsgUnix([]byte{0}, unix.UnixRights(fd), nil)
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (s *Server) dial(ctx context.Context, name string) (*net.UnixConn, error) {
	for {
		conn, err := socket.Dial(ctx, "unix", name, func(conn net.Conn) error {
			if err := socket.CheckUser(conn.(*net.UnixConn)); err != nil {
				return err
			}
			return auth.Dial(conn, s.secret, Purpose)
		})
		if err == nil {
			return conn.(*net.UnixConn), nil
		}
		// A full backlog fails a Unix connection at once.
		if !errors.Is(err, syscall.EAGAIN) || !socket.Sleep(ctx, socket.RetryPause) {
			return nil, err
		}
	}
}

// Reaches reports whether the server with that name serves this process. Any doubt is an
// error, because a wrong "no" would silently send a node's rows over the network.
func (s *Server) Reaches(ctx context.Context, name string) (bool, error) {
	conn, err := s.dial(ctx, name)
	switch {
	case err == nil:
		return true, conn.Close()
	case errors.Is(err, syscall.ECONNREFUSED), errors.Is(err, socket.ErrOtherUser),
		errors.Is(err, fs.ErrNotExist), errors.Is(err, fs.ErrPermission):
		return false, nil
	default:
		return false, err
	}
}

// Fetch returns the files that the server with that name has under a number. The caller
// closes them, even after an error.
func (s *Server) Fetch(ctx context.Context, name string, number uint64) (files []*os.File, err error) {
	conn, err := s.dial(ctx, name)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	err = socket.During(ctx, conn, func() error {
		if err := frame.Write(conn, frame.Frame{Kind: frame.Fetch, Number: number}); err != nil {
			return err
		}
		files, err = receiveFiles(conn)
		return err
	})
	return files, err
}

func receiveFiles(conn *net.UnixConn) (files []*os.File, err error) {
	reply, err := frame.Read(conn, 1)
	switch {
	case err != nil:
		return nil, err
	case reply.Kind == frame.Refusal:
		return nil, errors.New(string(reply.Body))
	case reply.Kind != frame.Files || reply.Number > MaxFiles:
		return nil, reply.Unexpected()
	}
	control := make([]byte, unix.CmsgSpace(4))
	for i := range int(reply.Number) {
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
			return files, errors.Join(fmt.Errorf("it could not send descriptor %d of %d, which may be closed", i, reply.Number), err)
		}
		// The kernel drops a descriptor for which the receiver has no room.
		if len(files) != i+1 {
			return files, limits.Explain(fmt.Errorf("descriptor %d of %d did not arrive: %w", i, reply.Number, syscall.EMFILE))
		}
	}
	return files, nil
}

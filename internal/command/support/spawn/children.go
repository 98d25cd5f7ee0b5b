package spawn

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/gob"
	"errors"
	"fmt"
	"io"
	random "math/rand/v2"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/shunter-ep/shunter/internal/engine"
)

// childVariable holds the rank of a process that spawn has started.
const childVariable = "SHUNTER_CHILD_RANK"

// grace is how long children get to end by themselves once one has failed, and
// again once they have been told to.
const grace = 3 * time.Second

// childConfig reaches a child on its standard input, which keeps the secret out of its
// environment. The input then stays open: its end tells the child to stop, even
// if the parent was killed.
type childConfig[J any] struct {
	Addr, Secret, Device string
	Nodes                []int
	Job                  J
}

func (c *Command[J]) child(ctx context.Context, rank string) error {
	settings, err := c.settings()
	if err != nil {
		return err
	}
	var o childConfig[J]
	if settings.Rank, err = strconv.Atoi(rank); err == nil {
		err = gob.NewDecoder(os.Stdin).Decode(&o)
	}
	if err != nil {
		return fmt.Errorf("%s is set, but no parent has sent this rank its job: %w", childVariable, err)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		cancel(errors.New("the parent process has ended the run"))
	}()
	settings.Size, settings.Addr, settings.Secret, settings.Device = len(o.Nodes), o.Addr, o.Secret, o.Device
	SetNodes(&settings, NodeSizes(o.Nodes))
	g, err := engine.Join(ctx, settings)
	if err != nil {
		return err
	}
	return c.run(ctx, settings, o.Job, []*engine.Group{g})
}

// spawn starts a process per rank, and has reaped them all when it returns.
func (c *Command[J]) spawn(ctx context.Context, o childConfig[J]) error {
	program, err := os.Executable()
	if err != nil {
		return err
	}
	if o.Addr, err = freeAddr(); err != nil {
		return err
	}
	o.Secret = rand.Text()
	var message bytes.Buffer
	if err := gob.NewEncoder(&message).Encode(o); err != nil {
		return err
	}
	stopped, stop := context.WithCancel(ctx)
	defer stop()
	// Rank 0 reports for the group, so the others' errors are shown only if it has printed none.
	logs, failures := make([]bytes.Buffer, len(o.Nodes)), make([]error, len(o.Nodes))
	var running sync.WaitGroup
	var once sync.Once
	culprit := -1
	for rank := range o.Nodes {
		cmd := exec.CommandContext(stopped, program, os.Args[1:]...)
		cmd.Env, cmd.Stderr = append(os.Environ(), fmt.Sprint(childVariable, "=", rank)), &logs[rank]
		if rank == 0 {
			cmd.Stdout, cmd.Stderr = c.Stdout, c.Stderr
		}
		running.Go(func() {
			failures[rank] = supervise(cmd, message.Bytes())
			if failures[rank] != nil && (c.KillsItself == nil || !c.KillsItself(o.Job, rank) || !exitedWith(failures[rank], -1)) {
				once.Do(func() {
					culprit = rank
					time.AfterFunc(grace, stop)
				})
			}
		})
	}
	running.Wait()
	switch {
	case culprit < 0:
		return nil
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case exitedWith(failures[culprit], 1) && exitedWith(failures[0], 1) && (culprit == 0 || stopped.Err() == nil):
		return ErrReported
	}
	return fmt.Errorf("the process of rank %d failed: %w", culprit, errors.Join(failures[culprit], lastWords(&logs[culprit])))
}

// supervise runs one child to its end.
func supervise(cmd *exec.Cmd, message []byte) error {
	input, err := cmd.StdinPipe()
	if err != nil {
		return err
	}
	cmd.Cancel, cmd.WaitDelay = input.Close, grace
	if err := cmd.Start(); err != nil {
		return err
	}
	// A child that does not read its configuration fails, and says so itself.
	_, _ = input.Write(message)
	return cmd.Wait()
}

func exitedWith(err error, code int) bool {
	var exit *exec.ExitError
	return errors.As(err, &exit) && exit.ExitCode() == code
}

func lastWords(log *bytes.Buffer) error {
	if text := strings.TrimSpace(log.String()); text != "" {
		return errors.New(text)
	}
	return nil
}

// freeAddr returns a loopback address that nobody listens on. Its port lies
// below those that the system deals out, or a rank might be given it first.
func freeAddr() (addr string, err error) {
	for range 100 {
		var l net.Listener
		if l, err = net.Listen("tcp", fmt.Sprint("127.0.0.1:", 10000+random.IntN(10000))); err == nil {
			return l.Addr().String(), l.Close()
		}
	}
	return "", fmt.Errorf("no port is free on loopback: %w", err)
}

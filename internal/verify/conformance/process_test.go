package conformance

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"slices"

	"github.com/shunter-ep/shunter/internal/engine"
)

// childVariable turns the test binary into a rank. It holds a childOrder.
const childVariable = "SHUNTER_CONFORMANCE_RANK"

type childOrder struct {
	Spec                     spec
	Rank                     int
	Addr, Secret, Invitation string
}

// child is a rank in another process. It reads jobs from its standard input,
// and answers each with the text of a failure, which is empty after success.
type child struct {
	order   childOrder
	command *exec.Cmd
	jobs    io.WriteCloser
	answers *json.Decoder
	killed  bool
}

func startChildren(s spec) (children []player, err error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	order := childOrder{Spec: s, Addr: listener.Addr().String(), Secret: rand.Text()}
	if err := listener.Close(); err != nil {
		return nil, err
	}
	if m := s.Machine; m != nil && m.Namespaces != nil {
		order.Addr = fmt.Sprint(m.Namespaces[0].Addr, ":29500")
	}
	for order.Rank = 0; order.Rank < s.ranks(); order.Rank++ {
		c, err := startChild(order)
		if err != nil {
			return nil, errors.Join(err, (&team{players: children}).close())
		}
		children = append(children, c)
	}
	return children, nil
}

func startChild(order childOrder) (*child, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	text, err := json.Marshal(order)
	if err != nil {
		return nil, err
	}
	c := &child{order: order, command: exec.Command(self)}
	if m := order.Spec.Machine; m != nil {
		host, _ := m.place(order.Rank)
		c.command = m.command(self, host)
	}
	// Otherwise the race detector sleeps for a second at every exit.
	c.command.Env = append(slices.Concat(os.Environ(), c.command.Env), childVariable+"="+string(text), "GORACE=atexit_sleep_ms=0")
	c.command.Stderr = os.Stderr
	if c.jobs, err = c.command.StdinPipe(); err != nil {
		return nil, err
	}
	answers, err := c.command.StdoutPipe()
	if err != nil {
		return nil, err
	}
	c.answers = json.NewDecoder(answers)
	return c, c.command.Start()
}

func (c *child) play(ctx context.Context, j job) error {
	stop := context.AfterFunc(ctx, func() { _ = c.command.Process.Kill() })
	defer stop()
	var failure string
	err := json.NewEncoder(c.jobs).Encode(j)
	if err == nil {
		err = c.answers.Decode(&failure)
	}
	switch {
	case err != nil && j.Fault == killed && j.blames(c.order.Rank):
		c.killed = true
	case err != nil:
		return fmt.Errorf("rank %d's process has ended: %w", c.order.Rank, err)
	case failure != "":
		return errors.New(failure)
	}
	return nil
}

func (c *child) close() error {
	_ = c.jobs.Close()
	if err := c.command.Wait(); err != nil && !c.killed {
		return fmt.Errorf("rank %d's process: %w", c.order.Rank, err)
	}
	return nil
}

// serve is the life of a child.
func serve(text string) error {
	var order childOrder
	if err := json.Unmarshal([]byte(text), &order); err != nil {
		return err
	}
	settings := order.Spec.settings()
	settings.Rank, settings.Addr, settings.Secret, settings.Invitation = order.Rank, order.Addr, order.Secret, order.Invitation
	if m := order.Spec.Machine; m != nil {
		settings.Log = slog.New(slog.NewTextHandler(&childWarnings, &slog.HandlerOptions{Level: slog.LevelWarn}))
		if _, index := m.place(order.Rank); !m.OneGPU {
			settings.GPU = &index
		}
	}
	g, err := engine.Join(context.Background(), settings)
	if err != nil {
		return fmt.Errorf("rank %d cannot join: %w", order.Rank, err)
	}
	r := newRank(g, order.Spec, new(layers))
	jobs, answers := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	for {
		var j job
		if jobs.Decode(&j) != nil {
			return r.close()
		}
		var failure string
		if err := r.play(context.Background(), j); err != nil {
			failure = err.Error()
		}
		if err := answers.Encode(failure); err != nil {
			return errors.Join(err, r.close())
		}
	}
}

package cluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/shunter-ep/shunter/internal/control/fdpass"
	"github.com/shunter-ep/shunter/internal/sys/clock"
)

// sharedFiles are the files that a rank gives out during one Share.
type sharedFiles struct {
	collective uint64
	files      []*os.File
}

// Share is collective over the whole group, and passes descriptors within each
// node. It calls each once for every rank of this node, this one included, in
// rank order, with the files that the rank gave. They are valid only during that
// call, and each must not close them. If any rank fails, all return its error as
// Agree does.
func (m *Member) Share(ctx context.Context, mine []*os.File, each func(rank int, files []*os.File) error) error {
	var own error
	if len(mine) > fdpass.MaxFiles {
		own = fmt.Errorf("it shares %d descriptors, over the limit of %d", len(mine), fdpass.MaxFiles)
	} else if i := slices.Index(mine, nil); i >= 0 {
		own = fmt.Errorf("descriptor %d of the %d that it shares is nil", i, len(mine))
	}
	number := m.entered
	if own == nil {
		m.sharedFiles.Store(&sharedFiles{number, slices.Clone(mine)})
		defer m.sharedFiles.Store(nil)
	}

	// The first collective says that every rank's files can be fetched, and the second that
	// nobody needs them any more.
	parts, err := m.exchange(ctx, opShare, []byte(errorText(own)))
	if err != nil {
		// Other ranks may yet complete the first collective and enter the second. This rank enters
		// it too, so that all go on numbering them alike.
		ended, cancel := context.WithCancel(ctx)
		cancel()
		_ = m.agree(ended, opShareEnd, err)
		return err
	}
	texts, err := m.unwrap(parts)
	if err == nil {
		err = firstFailure(m.hosts, texts, m.rank, own)
	}
	if err != nil {
		return err
	}
	return m.agree(ctx, opShareEnd, m.collect(ctx, number, each))
}

// collect calls each with the files of every rank of this node.
func (m *Member) collect(ctx context.Context, number uint64, each func(int, []*os.File) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(m.life, cancel)()
	nodes := *m.nodes.Load()
	for rank, node := range nodes {
		if node != nodes[m.rank] || m.Lost(rank) {
			continue
		}
		if err := m.fetchFrom(ctx, rank, number, each); err != nil {
			return err
		}
	}
	return nil
}

func (m *Member) fetchFrom(ctx context.Context, rank int, number uint64, each func(int, []*os.File) error) error {
	var files []*os.File
	var err error
	switch {
	case rank == m.rank:
		files, err = m.offered(number)
	case m.siblings != nil:
		files, err = m.siblings[rank].offered(number)
	default:
		// The other half of the time is for telling the group who did not answer.
		ctx, cancel := clock.WithTimeout(ctx, m.cfg.Timeout/2)
		defer cancel()
		files, err = m.fds.Fetch(ctx, m.fdServers[rank], number)
		defer closeFiles(files)
	}
	if err != nil {
		return fmt.Errorf("get descriptors from %s: %w", m.hosts.one(rank), err)
	}
	return each(rank, files)
}

// offered returns the files of the Share that began with the given collective.
func (m *Member) offered(number uint64) ([]*os.File, error) {
	o := m.sharedFiles.Load()
	if o == nil || o.collective != number {
		return nil, errors.New("it has given up the call")
	}
	return o.files, nil
}

func closeFiles(files []*os.File) {
	for _, f := range files {
		f.Close()
	}
}

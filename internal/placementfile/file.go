// Package placementfile reads and writes the files that hold placement tables.
// Package placement defines their text, and does no I/O.
package placementfile

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/shunter-ep/shunter/internal/protocol/placement"
)

// maxFileBytes is far more than the largest tables take.
const maxFileBytes = 128 << 20

// Read loads the table of a file that has only one, and checks it.
func Read(path string) (*placement.Table, error) {
	m, err := ReadModel(path, 0)
	if err != nil {
		return nil, err
	}
	if len(m.Layers) > 1 {
		return nil, fmt.Errorf("placement table %s: it has %d layers; read it with ReadPlacements in Go, or shunter.eplb.load_placements in Python", path, len(m.Layers))
	}
	return m.Layers[0].Merged(), nil
}

// ReadModel loads a file of any format, and checks it. Only SGLang's needs the number of
// ranks, which is otherwise ignored.
func ReadModel(path string, ranks int) (*placement.Model, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("placement table: %w", err)
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(f, unicode.BOMOverride(transform.Nop)), maxFileBytes+1))
	if err != nil {
		return nil, fmt.Errorf("placement table: %w", err)
	}
	if len(text) > maxFileBytes {
		return nil, fmt.Errorf("placement table %s: it is not a table, since it is larger than %d MiB", path, maxFileBytes>>20)
	}
	m, err := placement.DecodeModel(text, ranks)
	if err != nil {
		return nil, fmt.Errorf("placement table %s: %w", path, err)
	}
	return m, nil
}

// Write checks the table and saves it. A reader sees the old file or the new one,
// and never a part, whenever this process ends.
func Write(path string, t *placement.Table) error {
	if err := t.Check(); err != nil {
		return cannotWrite(path, err)
	}
	return cannotWrite(path, replace(path, t.Encode()))
}

// WriteModel saves tables that placement.PlanModel made for a format, whole or not at all.
func WriteModel(path string, m *placement.Model, format placement.Format) error {
	return cannotWrite(path, replace(path, m.EncodeAs(format)))
}

func cannotWrite(path string, err error) error {
	if err == nil {
		return nil
	}
	// The temporary file's name would only mislead.
	if failed, ok := errors.AsType[*fs.PathError](err); ok {
		err = failed.Err
	}
	return fmt.Errorf("cannot write the placement table %s: %w", path, err)
}

func replace(path string, text []byte) error {
	if info, err := os.Stat(path); err == nil {
		if !info.Mode().IsRegular() {
			return errors.New("it is not a regular file")
		}
		// Renaming would replace a link, and leave what it points to.
		if path, err = filepath.EvalSymlinks(path); err != nil {
			return err
		}
	}
	return renameio.WriteFile(path, text, 0o666, renameio.WithTempDir(filepath.Dir(path)))
}

package inputfile

import (
	"errors"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

func TestRead(t *testing.T) {
	path := filepath.Join(t.TempDir(), "text under the wrong name.npy")
	if _, err := Read(path); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing file gave %v", err)
	}
	read := func(data string) (*Table, error) {
		if err := os.WriteFile(path, []byte(data), 0o600); err != nil {
			t.Fatal(err)
		}
		return Read(path)
	}
	if got, err := read("5,17,2\n9,-1,3\n"); err != nil || !slices.Equal(got.IDs, small.IDs) {
		t.Errorf("got %v, %v; want %v", got, err, small)
	}
	if _, err := read("5,17\n9,x\n"); err == nil || !strings.Contains(err.Error(), path+": line 2") {
		t.Errorf("the error %v does not name the file and the line", err)
	}
	if err := os.Truncate(path, maxFileBytes+1); err != nil {
		t.Fatal(err)
	}
	if _, err := Read(path); err == nil || !strings.Contains(err.Error(), "larger than 1 GiB") {
		t.Errorf("an oversized file gave %v", err)
	}
}

var seeds = []string{
	"5,17,2\n9,-1,3\n",
	"Title\r\n,0,1\r\n0,5.0,6.0\r\n1,8.0,9.0\r\n",
	"token;e0;e1\n0;\"5,0\";6\n# note\n1;8;9\n",
	"  0 1\n0 5 6\n1 8 9\n",
	"| a | b |\n|---|---|\n| 5 | 6 |\n",
	"0\n4\n",
	toUTF16("\uFEFF5\t6\n8\t9\n", false),
	npyFile(1, "'>i2'", "True", "2, 3", encode(">i2", small.IDs)),
	npyFile(3, "'<f4'", "False", "6,", encode("<f4", small.IDs)),
}

// checkAnyInput holds for every input: an error, or a table that is consistent.
func checkAnyInput(t *testing.T, data []byte) {
	got, err := parse(data)
	if err != nil {
		if len(err.Error()) > 1000 || strings.Contains(err.Error(), "\n") {
			t.Fatalf("%q: the message is not one short line: %v", data, err)
		}
		return
	}
	if got.Tokens < 1 || got.TopK < 1 || len(got.IDs) != got.Tokens*got.TopK || len(got.IDs) > len(data) || slices.Min(got.IDs) < -1 {
		t.Fatalf("%q: inconsistent table %v", data, got)
	}
}

func FuzzParse(f *testing.F) {
	for _, seed := range seeds {
		f.Add([]byte(seed))
	}
	f.Fuzz(checkAnyInput)
}

// damaged returns one of some texts with a few bytes changed.
func damaged(r *rand.Rand, texts []string) []byte {
	const alphabet = "0129,,;|\t \n\n\r\"'#-.ex()\x00\xFF"
	data := []byte(texts[r.IntN(len(texts))])
	for range 1 + r.IntN(4) {
		at := r.IntN(len(data) + 1)
		data = slices.Delete(data, at, min(len(data), at+r.IntN(3)))
		if r.IntN(3) > 0 {
			data = slices.Insert(data, at, alphabet[r.IntN(len(alphabet))])
		}
	}
	return data
}

func TestDamagedFiles(t *testing.T) {
	r := rand.New(rand.NewPCG(3, 0))
	for range 20000 {
		checkAnyInput(t, damaged(r, seeds))
	}
}

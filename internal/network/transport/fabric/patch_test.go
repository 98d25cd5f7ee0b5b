//go:build fabric && cgo && linux

package fabric

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/network/transport/transporttest"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// libcIsUntouched compares the code of libc, while endpoints are open, with its file.
func libcIsUntouched(t *testing.T, open transporttest.Opener) {
	jobs := transporttest.Jobs(2)
	jobs[0].Rails, jobs[1].Rails = 1, 1
	transporttest.Connect(t, open, jobs, 4096)
	maps, err := os.ReadFile("/proc/self/maps")
	if err != nil {
		t.Fatal(err)
	}
	compared := 0
	for line := range strings.Lines(string(maps)) {
		var start, end, offset int
		var mode, path string
		if n, _ := fmt.Sscanf(line, "%x-%x %s %x %s %s %s", &start, &end, &mode, &offset, new(string), new(string), &path); n < 7 ||
			mode != "r-xp" || !strings.HasPrefix(filepath.Base(path), "libc.so") {
			continue
		}
		file, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		if compared++; !bytes.Equal(mem.Slice[byte](mem.Addr(start), end-start), file[offset:][:end-start]) {
			t.Errorf("the code of %s has been rewritten between the offsets %#x and %#x", path, offset, offset+end-start)
		}
	}
	if compared == 0 {
		t.Errorf("libc is not among the mappings:\n%s", maps)
	}
}

package ncclenv

import (
	"maps"
	"os"
	"path/filepath"
	"testing"
)

func write(t *testing.T, dir, name, text string) string {
	path := filepath.Join(dir, name)
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestFilesCountInNCCLsOrder(t *testing.T) {
	dir := t.TempDir()
	site := write(t, dir, "site", "\ufeffNCCL_IB_TC=106 # lossless\r\n#NCCL_IB_PKEY=1\r\nNCCL_IB_SL=1\r\nPATH=/\r\nNCCL_IB_HCA==mlx5_0")
	home := write(t, dir, ".nccl.conf", "NCCL_IB_SL=2\nNCCL_IB_SL=3\nnonsense\n")
	named := write(t, dir, "named", "NCCL_IB_SL=4\n")
	for _, c := range []struct {
		env  map[string]string
		want Setting
	}{
		{nil, Setting{"1", site}},
		{map[string]string{"HOME": dir}, Setting{"2", home}},
		{map[string]string{"HOME": dir, "NCCL_CONF_FILE": named}, Setting{"4", named}},
		{map[string]string{"HOME": dir, "NCCL_CONF_FILE": named + "-absent"}, Setting{"1", site}},
	} {
		want := map[string]Setting{"NCCL_IB_TC": {"106", site}, "NCCL_IB_HCA": {"=mlx5_0", site}, "NCCL_IB_SL": c.want}
		if got := read(func(name string) string { return c.env[name] }, site); !maps.Equal(got, want) {
			t.Errorf("with %v: got %v, want %v", c.env, got, want)
		}
	}
}

func TestTheEnvironmentComesFirst(t *testing.T) {
	env := map[string]string{"NCCL_CONF_FILE": write(t, t.TempDir(), "conf", "NCCL_IB_SL=1\nNCCL_IB_TC=2\nSHUNTER_HEAP=3\n"), "NCCL_IB_SL": "5"}
	getenv := Getenv(func(name string) string { return env[name] })
	if got := [...]string{getenv("NCCL_IB_SL"), getenv("NCCL_IB_TC"), getenv("SHUNTER_HEAP")}; got != [...]string{"5", "2", ""} {
		t.Errorf("got %q", got)
	}
}

package config

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// variables stands in for an environment, given as NAME=value, separated by semicolons.
func variables(list string) func(string) string {
	return func(name string) string {
		_, rest, _ := strings.Cut(";"+list, ";"+strings.TrimPrefix(name, "SHUNTER_")+"=")
		value, _, _ := strings.Cut(rest, ";")
		return value
	}
}

func TestSettingsComeFromFieldsThenVariablesThenDefaults(t *testing.T) {
	for _, test := range []struct {
		given     Settings
		env, want string
	}{
		{Settings{}, "", "auto auto auto 0 5m0s 0"},
		{Settings{}, "KERNELS= AVX2 ;HEAP=256MiB;TIMEOUT=90;SMS=4;TRANSPORT=tcp", "cpu avx2 tcp 268435456 1m30s 4"},
		{Settings{}, "KERNELS=ampere;HEAP=1.5GB;TIMEOUT=250ms", "cuda ampere auto 1500000000 250ms 0"},
		{Settings{Device: "cpu", Heap: 7, Timeout: time.Second}, "DEVICE=cuda;HEAP=junk;TIMEOUT=9", "cpu auto auto 7 1s 0"},
	} {
		s := test.given
		s.Getenv = variables(test.env)
		err := cmp.Or(s.Resolve(), s.Resolve())
		if got := fmt.Sprintf("%s %s %s %d %v %d", s.Device, s.Kernels, s.Transport, s.Heap, s.Timeout, s.SMs); err != nil || got != test.want {
			t.Errorf("%q: wanted %q, got %q and %v", test.env, test.want, got, err)
		}
	}
}

func TestBadVariablesAreNamed(t *testing.T) {
	for env, want := range map[string]string{
		"DEVICE=gpu":                `SHUNTER_DEVICE is "gpu", but must be one of auto, cpu, cuda`,
		"DEVICE=cpu;KERNELS=hopper": "the hopper kernels run on the device cuda",
		"TRANSPORT=udp":             "SHUNTER_TRANSPORT",
		"HEAP=1,5GB":                `SHUNTER_HEAP: "1,5GB" is not a size`,
		"HEAP=-1":                   "is not a size",
		"HEAP=0":                    "is not a size",
		"HEAP=9EiB":                 "is not a size",
		"TIMEOUT=soon":              `SHUNTER_TIMEOUT: "soon" is not a time`,
		"TIMEOUT=0":                 "is not a time",
		"RANKS_PER_NODE=2.5":        "SHUNTER_RANKS_PER_NODE",
		"SMS=-4":                    "SHUNTER_SMS",
	} {
		if err := (&Settings{Getenv: variables(env)}).Resolve(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: wanted an error with %q, got %v", env, want, err)
		}
	}
}

func TestNCCLsFileAddsToTheVariables(t *testing.T) {
	file := filepath.Join(t.TempDir(), "nccl.conf")
	s := Settings{Getenv: variables("NCCL_CONF_FILE=" + file)}
	if err := cmp.Or(os.WriteFile(file, []byte("NCCL_IB_TC=106\n"), 0o600), s.Resolve()); err != nil || s.Getenv("NCCL_IB_TC") != "106" {
		t.Errorf("the traffic class is %q, and the error %v", s.Getenv("NCCL_IB_TC"), err)
	}
}

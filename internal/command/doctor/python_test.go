package doctor

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/engine/config"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// Each case has a folder of made-up packages, beside Shunter's real import hook.
func TestPythonPackages(t *testing.T) {
	python := findPython()
	testenv.Need(t, python != "", "the test needs python3")
	hook, err := os.ReadFile("../../../python/_shunter_import.py")
	if err != nil {
		t.Fatal(err)
	}
	// The environment hides the packages of this machine.
	venv := t.TempDir()
	if out, err := exec.Command(python, "-m", "venv", "--without-pip", venv).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	const unimportable = "raise SystemExit('imported')"
	shunter := func(version string) map[string]string {
		return map[string]string{
			"shunter/__init__.py": unimportable, "shunter/_dropin/deep_ep/__init__.py": unimportable, "_shunter_import.py": string(hook),
			"sitecustomize.py": "import _shunter_import; print('Welcome')", "shunter-0.dist-info/METADATA": "Name: shunter\nVersion: " + version,
		}
	}
	torch := func(version, cuda string) map[string]string {
		return map[string]string{"torch/__init__.py": unimportable, "torch/version.py": "__version__ = '" + version + "'\ncuda = " + cuda}
	}
	files := map[string]map[string]string{
		"shunter": shunter(config.Version), "old-shunter": shunter("0.0.1"), "numpy": {"numpy/__init__.py": ""}, "DeepEP": {"deep_ep/__init__.py": unimportable},
		"torch": torch("2.11.0+cu128", "'12.8'"), "cpu-torch": torch("2.11.0", "None"), "old-torch": torch("2.2.1", "'12.1'"),
	}
	for _, c := range []struct {
		packages, variables string
		want                []string
	}{
		{"", "", []string{"0 warnings", "Shunter's package is not installed", "PyTorch is not installed", "import deep_ep fails"}},
		{"shunter torch numpy", "", []string{"0 warnings", "PyTorch 2.11.0+cu128, built for CUDA 12.8", "deep_ep gives Shunter"}},
		{"shunter torch numpy DeepEP", "", []string{"1 warning", "gives DeepEP and not Shunter", "SHUNTER_REPLACE_DEEP_EP=1"}},
		{"shunter torch numpy DeepEP", "SHUNTER_REPLACE_DEEP_EP=1", []string{"0 warnings", "deep_ep gives Shunter"}},
		{"shunter torch numpy DeepEP", "SHUNTER_REPLACE_DEEP_EP=0", []string{"0 warnings", "deep_ep gives DeepEP"}},
		{"shunter torch numpy", "SHUNTER_REPLACE_DEEP_EP=yes", []string{"1 warning", "must be 1 for Shunter"}},
		{"old-shunter old-torch numpy", "", []string{"2 warnings", "is Shunter 0.0.1, but", "2.2.1 is too old"}},
		{"shunter cpu-torch numpy", "", []string{"1 warning", "built without CUDA", "cannot use the GPUs"}},
		{"shunter torch", "", []string{"1 warning", "NumPy is not installed"}},
		{"shunter", "", []string{"1 warning", "PyTorch is not installed"}},
	} {
		site := t.TempDir()
		for name := range strings.FieldsSeq(c.packages) {
			writeFiles(t, site, files[name])
		}
		e := onHost(t, "PYTHONPATH="+site+" "+c.variables)
		e.python, e.gpus = filepath.Join(venv, "bin", "python3"), make([]gpu, 1)
		e.checkVariables()
		e.checkPython(t.Context())
		expect(t, e.report(), true, c.want...)
	}
}

func writeFiles(t *testing.T, dir string, files map[string]string) {
	t.Helper()
	for name, text := range files {
		path := filepath.Join(dir, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
	}
}

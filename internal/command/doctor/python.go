package doctor

import (
	"cmp"
	"context"
	_ "embed" // The script is embedded.
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/shunter-ep/shunter/internal/engine/config"
	"github.com/shunter-ep/shunter/internal/sys/clock"
)

//go:embed python.py
var pythonScript string

// packages is what pythonScript prints. A field is empty if its package is not installed.
type packages struct {
	Python, Executable string
	// Torch and Shunter are versions, and CUDA is the version that PyTorch was built for.
	Torch, CUDA, Shunter                      string
	TorchDir, NumPyDir, ShunterDir, DeepEPDir string
}

// findPython returns the interpreter of the environment in which pip has installed this
// command, or else the one on the PATH. It returns "" if there is none.
func findPython() string {
	program, _ := os.Executable()
	for _, name := range []string{filepath.Join(filepath.Dir(program), "python3"), "python3", "python"} {
		if path, err := exec.LookPath(name); err == nil {
			return path
		}
	}
	return ""
}

// checkPython says which PyTorch and which deep_ep a Python job would import.
func (e *checker) checkPython(ctx context.Context) {
	if e.python == "" {
		e.note("python", "there is none on the PATH, so no package was checked")
		return
	}
	found, err := e.findPackages(ctx)
	if err != nil {
		e.warn("python", fmt.Sprintf("%s could not list its packages: %v", e.python, err), "Fix what this names, or activate the job's environment first.")
		return
	}
	e.judgePackages(found)
}

func (e *checker) findPackages(ctx context.Context) (found packages, err error) {
	ctx, cancel := clock.WithTimeout(ctx, e.timeout())
	defer cancel()
	cmd := exec.CommandContext(ctx, e.python, "-c", pythonScript)
	cmd.Env, cmd.WaitDelay = []string{}, time.Second
	for name, value := range e.env {
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	output, err := cmd.Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return found, errors.New(cmp.Or(lastLine(exit.Stderr), exit.Error()))
	} else if err != nil {
		return found, err
	}
	// A site's start-up files may print too.
	return found, json.Unmarshal([]byte(lastLine(output)), &found)
}

func lastLine(output []byte) string {
	text := strings.TrimSpace(string(output))
	return text[strings.LastIndexByte(text, '\n')+1:]
}

// judgePackages warns only if Shunter's package is installed, since a Go program needs none of them.
func (e *checker) judgePackages(p packages) {
	e.note("python", fmt.Sprintf("Python %s at %s", p.Python, p.Executable))
	installed := p.ShunterDir != ""
	switch {
	case !installed:
		e.note("python", "Shunter's package is not installed there, so it can run no Python job with Shunter")
	case p.Shunter != "" && p.Shunter != config.Version:
		e.warn("python", fmt.Sprintf("the package in %s is Shunter %s, but this command is %s", p.ShunterDir, p.Shunter, config.Version),
			"Run the shunter command that pip installed with that package, so that the doctor checks the same release.")
	}
	e.judgeTorch(p, installed)

	deepEP := "DeepEP"
	switch {
	case p.DeepEPDir == "":
		deepEP = "not importable"
		e.note("python", "import deep_ep fails, since neither DeepEP nor Shunter provides it")
	case installed && strings.HasPrefix(p.DeepEPDir, p.ShunterDir+string(filepath.Separator)):
		deepEP = "Shunter"
		e.note("python", "import deep_ep gives Shunter, from "+p.DeepEPDir)
	case installed && strings.TrimSpace(e.getenv("SHUNTER_REPLACE_DEEP_EP")) != "0":
		e.warn("python", "import deep_ep gives DeepEP and not Shunter, from "+p.DeepEPDir,
			"Set SHUNTER_REPLACE_DEEP_EP=1 on all ranks, or uninstall DeepEP. Set it to 0 if you mean to keep DeepEP.")
	default:
		e.note("python", "import deep_ep gives DeepEP, from "+p.DeepEPDir)
	}
	e.own.Alike["PyTorch's version"], e.own.Alike["deep_ep"] = cmp.Or(p.Torch, "none"), deepEP
}

func (e *checker) judgeTorch(p packages, needed bool) {
	const install = "Install PyTorch 2.3 or later, and NumPy."
	if p.Torch == "" && needed {
		e.warn("python", "PyTorch is not installed", install)
		return
	} else if p.Torch == "" {
		e.note("python", "PyTorch is not installed")
		return
	}
	build := "without CUDA"
	if p.CUDA != "" {
		build = "for CUDA " + p.CUDA
	}
	e.note("python", fmt.Sprintf("PyTorch %s, built %s, in %s", p.Torch, build, p.TorchDir))
	var major, minor int
	_, err := fmt.Sscanf(p.Torch, "%d.%d", &major, &minor)
	switch {
	case !needed:
	case err == nil && (major < 2 || major == 2 && minor < 3):
		e.warn("python", fmt.Sprintf("PyTorch %s is too old", p.Torch), install)
	case p.NumPyDir == "":
		e.warn("python", "NumPy is not installed, and PyTorch needs it to set up a group", install)
	case p.CUDA == "" && len(e.gpus) > 0:
		e.warn("python", "this PyTorch cannot use the GPUs", "Install a build of PyTorch for CUDA.")
	}
}

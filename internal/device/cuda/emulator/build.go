package emulator

import (
	"cmp"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/cpu"
	"golang.org/x/sys/unix"
)

const (
	libraryName = "libcuda.so.1"
	keepUnused  = 24 * time.Hour
)

// ErrUnavailable is wrapped by the error of a build that this machine cannot do.
var ErrUnavailable = errors.New("the CUDA emulator needs Linux, g++ and the source tree")

// Control-flow protection and fortified jumps both object to switching stacks.
var commonFlags = []string{"-std=c++20", "-fPIC", "-g1", "-fvisibility=hidden", "-fcf-protection=none", "-U_FORTIFY_SOURCE"}

var kernelPattern = regexp.MustCompile(`annotate_kernel\)\)\s*void\s+(\w+)\s*\(`)

// Build compiles the emulator with the project's kernels, unless the user's
// cache has them, and returns the library's path. Many processes may call it at once.
func Build() (path string, err error) {
	return BuildFrom(filepath.Join(packageDir(), "..", "kernels", "all.cu"))
}

// BuildFrom is Build for the kernels of another translation unit. That may
// include the files beside it and those beside the project's kernels.
func BuildFrom(unit string) (path string, err error) {
	if runtime.GOOS != "linux" {
		return "", ErrUnavailable
	}
	src := filepath.Join(packageDir(), "src")
	if _, err := os.Stat(src); err != nil {
		return "", fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	compiler, err := exec.Command("g++", "--version").Output()
	if err != nil {
		return "", fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	if unit, err = filepath.Abs(unit); err != nil {
		return "", err
	}
	// The driver is cached apart, since kernels change far more often.
	driver, err := cached(fmt.Sprint(string(compiler), commonFlags), []string{src + "/*", packageDir() + "/build.go"},
		func(dir string) error { return buildDriver(dir, src) })
	if err != nil {
		return "", err
	}
	inputs := []string{unit, filepath.Dir(unit) + "/*.cu*", filepath.Dir(unit) + "/*.h", packageDir() + "/../kernels/*.cuh"}
	dir, err := cached(fmt.Sprint(driver, filepath.Base(unit), kernelFlags(src)), inputs, func(dir string) error {
		if err := os.Link(filepath.Join(driver, libraryName), filepath.Join(dir, libraryName)); err != nil {
			return err
		}
		if err := os.Symlink(libraryName, filepath.Join(dir, "libnvidia-ml.so.1")); err != nil {
			return err
		}
		var ampere, oneNode, simple error
		var wg sync.WaitGroup
		wg.Go(func() { ampere = buildKernels(dir, src, unit, "sm80", "-DSHUNTER_HOPPER=0") })
		if filepath.Base(unit) == "all.cu" {
			build := func(name string) error {
				return buildKernels(dir, src, filepath.Join(filepath.Dir(unit), name+".cu"), name, "-DSHUNTER_HOPPER=1")
			}
			wg.Go(func() { oneNode, simple = build("one_node"), build("simple") })
		}
		hopper := buildKernels(dir, src, unit, "sm90", "-DSHUNTER_HOPPER=1")
		wg.Wait()
		return cmp.Or(hopper, ampere, oneNode, simple)
	})
	if err != nil {
		return "", err
	}
	return filepath.Join(dir, libraryName), nil
}

func packageDir() string {
	_, file, _, _ := runtime.Caller(0)
	return filepath.Dir(file)
}

// buildDriver compiles one translation unit, which parses the standard headers once.
func buildDriver(dir, src string) error {
	files, err := filepath.Glob(src + "/*.cpp")
	if err != nil {
		return err
	}
	var unit strings.Builder
	for _, file := range files {
		fmt.Fprintf(&unit, "#include %q\n", file)
	}
	_, err = compile(unit.String(), commonFlags, "-O2", "-Wall", "-shared", "-pthread", "-Wl,-soname,"+libraryName,
		"-o", filepath.Join(dir, libraryName), "-xc++", "-", "-ldl")
	return err
}

func kernelFlags(src string) []string {
	flags := slices.Concat(commonFlags, []string{
		"-O1", "-w", "-I" + src, "-DSHUNTER_EMULATOR", "-ffp-contract=off", "-fno-strict-aliasing",
		"-fsanitize=alignment,bounds", "-fno-sanitize-recover=all",
	})
	if cpu.X86.HasFMA {
		flags = append(flags, "-mfma")
	}
	return flags
}

func buildKernels(dir, src, unit, target, define string) error {
	flags := append(kernelFlags(src), define, "-xc++", "-")
	text := fmt.Sprintf("#include <builtins.h>\n#include %q\nnamespace shunter {}\nusing namespace shunter;\n", unit)
	expanded, err := compile(text, flags, "-E", "-P")
	if err != nil {
		return err
	}
	for _, match := range kernelPattern.FindAllStringSubmatch(expanded, -1) {
		text += "EMULATOR_EXPORT(" + match[1] + ")\n"
	}
	// Linking apart leaves out the sanitizer's library: the driver has the handlers.
	name := filepath.Join(dir, "kernels_"+target)
	if _, err := compile(text, flags, "-c", "-o", name+".o"); err != nil {
		return err
	}
	if _, err := compile("", nil, "-shared", "-Wl,-z,defs", "-o", name+".so", name+".o", filepath.Join(dir, libraryName)); err != nil {
		return err
	}
	return os.Remove(name + ".o")
}

func compile(stdin string, flags []string, more ...string) (string, error) {
	cmd := exec.Command("g++", slices.Concat(flags, more)...)
	var diagnostics strings.Builder
	cmd.Stdin, cmd.Stderr = strings.NewReader(stdin), &diagnostics
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("build the emulator: g++: %w\n%s", err, &diagnostics)
	}
	return string(out), nil
}

// cached returns a directory that build has filled, named for the key and for
// the files that match the patterns. It appears whole or not at all.
func cached(key string, patterns []string, build func(dir string) error) (string, error) {
	name, err := digest(key, patterns)
	if err != nil {
		return "", err
	}
	root, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	root = filepath.Join(root, "shunter", "emulator")
	if err := os.MkdirAll(root, 0o700); err != nil {
		return "", err
	}
	dir, now := filepath.Join(root, name), time.Now()
	if os.Chtimes(dir, now, now) == nil {
		return dir, nil
	}
	lock, err := os.Open(root)
	if err != nil {
		return "", err
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return "", fmt.Errorf("lock %s: %w", root, err)
	}
	if _, err := os.Stat(dir); err == nil {
		return dir, nil
	}
	prune(root)
	draft, err := os.MkdirTemp(root, "draft")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(draft)
	if err := build(draft); err != nil {
		return "", err
	}
	return dir, os.Rename(draft, dir)
}

func digest(key string, patterns []string) (string, error) {
	hash := sha256.New()
	fmt.Fprintln(hash, key)
	for _, pattern := range patterns {
		files, err := filepath.Glob(pattern)
		if err != nil {
			return "", err
		}
		for _, file := range files {
			content, err := os.ReadFile(file)
			if err != nil {
				return "", err
			}
			fmt.Fprintf(hash, "%s %d\n%s", filepath.Base(file), len(content), content)
		}
	}
	return fmt.Sprintf("%.12x", hash.Sum(nil)), nil
}

// prune removes builds that nobody has asked for lately. A failure only costs space.
func prune(root string) {
	entries, _ := os.ReadDir(root)
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && time.Since(info.ModTime()) > keepUnused {
			_ = os.RemoveAll(filepath.Join(root, entry.Name()))
		}
	}
}

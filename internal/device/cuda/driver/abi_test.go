package driver

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// findHeader looks under CUDA_HOME, and then in the toolkit of the nvcc on PATH.
func findHeader() string {
	roots := []string{os.Getenv("CUDA_HOME")}
	if nvcc, err := exec.LookPath("nvcc"); err == nil {
		roots = append(roots, filepath.Dir(filepath.Dir(nvcc)))
	}
	for _, root := range roots {
		for _, pattern := range []string{"include/cuda.h", "targets/*/include/cuda.h"} {
			if found, _ := filepath.Glob(filepath.Join(root, pattern)); root != "" && found != nil {
				return found[0]
			}
		}
	}
	return ""
}

func TestABIMatchesTheHeader(t *testing.T) {
	header := findHeader()
	testenv.Need(t, header != "", "cuda.h is neither under CUDA_HOME nor beside nvcc")
	_, err := exec.LookPath("g++")
	testenv.Need(t, err == nil, "g++ is not installed")
	source, err := os.ReadFile("abi.go")
	if err != nil {
		t.Fatal(err)
	}

	var program strings.Builder
	fmt.Fprintf(&program, "#include <stddef.h>\n#include %q\n", header)
	program.WriteString("template <class... A> constexpr int arity(CUresult (*)(A...)) { return sizeof...(A); }\n" +
		"#define QUOTE(x) #x\n#define EXPANDED(x) QUOTE(x)\n")
	assert := func(format string, args ...any) { fmt.Fprintf(&program, "static_assert("+format+");\n", args...) }

	for _, s := range symbols {
		assert("arity(%s) == %d", s.name, s.arity)
		// The header maps a plain name to its newest version, but for this one.
		if s != cuDeviceGetUUID {
			assert("!__builtin_strcmp(EXPANDED(%s), %q)", strings.TrimSuffix(s.name, "_v2"), s.name)
		}
	}
	constants := regexp.MustCompile(`= (\d+)(?: +// (\w+))?`).FindAllStringSubmatch(string(source), -1)
	if len(constants) == 0 {
		t.Fatal("abi.go has no constants")
	}
	for _, constant := range constants {
		// A constant without its C name in a comment does not compile.
		assert("%s == %s", constant[2], constant[1])
	}
	for name, layout := range map[string]reflect.Type{
		"CUlaunchConfig":      reflect.TypeFor[launchConfig](),
		"CUlaunchAttribute":   reflect.TypeFor[launchAttribute](),
		"CUmemAllocationProp": reflect.TypeFor[allocationProperties](),
		"CUmemAccessDesc":     reflect.TypeFor[accessDescription](),
	} {
		assert("sizeof(%s) == %d && alignof(%[1]s) == %[3]d", name, layout.Size(), layout.Align())
		for field := range layout.Fields() {
			if field.Name != "_" {
				assert("offsetof(%s, %s) == %d && sizeof(%[1]s{}.%[2]s) == %[4]d", name, field.Tag.Get("c"), field.Offset, field.Type.Size())
			}
		}
	}

	compiler := exec.Command("g++", "-std=c++17", "-fsyntax-only", "-xc++", "-")
	compiler.Stdin = strings.NewReader(program.String())
	if out, err := compiler.CombinedOutput(); err != nil {
		t.Fatalf("the binding differs from %s, and is written against CUDA 12.4: %v\n%s", header, err, out)
	}
}

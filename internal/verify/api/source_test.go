package api

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"os"
	"path"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// eachSource calls f with every Go and Python file of the product.
func eachSource(t *testing.T, f func(name, text string)) {
	tree := os.DirFS("../../..")
	ofTests := regexp.MustCompile(`test(s|env|data|\.go)?(/|$)|conformance/|emulator/`)
	names, err := fs.Glob(tree, "*.go")
	for _, dir := range []string{"cmd", "internal", "python"} {
		if err == nil {
			err = fs.WalkDir(tree, dir, func(name string, _ fs.DirEntry, err error) error {
				names = append(names, name)
				return err
			})
		}
	}
	if err != nil {
		t.Fatal(err)
	}
	for _, name := range names {
		if ext := path.Ext(name); ext != ".go" && ext != ".py" || ofTests.MatchString(name) {
			continue
		}
		text, err := fs.ReadFile(tree, name)
		if err != nil {
			t.Fatal(err)
		}
		f(name, string(text))
	}
}

func TestListingOfVariables(t *testing.T) {
	var names []string
	literal := regexp.MustCompile(`"(SHUNTER_[A-Z0-9_]*[A-Z0-9])"`)
	eachSource(t, func(_, text string) {
		for _, match := range literal.FindAllStringSubmatch(text, -1) {
			// A command sets this one for its own children.
			if match[1] != "SHUNTER_CHILD_RANK" {
				names = append(names, match[1])
			}
		}
	})
	testenv.Listing(t, "variables.txt", names)
}

// A field is public if its tag names it. Messages between ranks have no such tags.
func TestListingOfJSON(t *testing.T) {
	var lines []string
	eachSource(t, func(name, text string) {
		if !strings.Contains(text, "`json:") {
			return
		}
		file, err := parser.ParseFile(token.NewFileSet(), name, text, parser.SkipObjectResolution)
		if err != nil {
			t.Fatal(err)
		}
		owner := ""
		for node := range ast.Preorder(file) {
			if spec, ok := node.(*ast.TypeSpec); ok {
				owner = spec.Name.Name
			}
			if field, ok := node.(*ast.Field); ok && field.Tag != nil {
				tag := reflect.StructTag(strings.Trim(field.Tag.Value, "`")).Get("json")
				if tag != "" && tag != "-" && tag[0] != ',' {
					lines = append(lines, fmt.Sprintf("%s %s %s %s", path.Dir(name), owner, tag, types.ExprString(field.Type)))
				}
			}
		}
	})
	testenv.Listing(t, "json.txt", lines)
}

package api

import (
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

const module = "github.com/shunter-ep/shunter"

func TestListingOfGo(t *testing.T) {
	// The compiler's summary of a package holds all that it mentions of others.
	list := exec.CommandContext(t.Context(), "go", "list", "-export", "-f={{.Export}}", module)
	list.Env, list.Stderr = append(os.Environ(), "CGO_ENABLED=0"), os.Stderr
	summary, err := list.Output()
	if err != nil {
		t.Fatal(err)
	}
	open := func(string) (io.ReadCloser, error) { return os.Open(strings.TrimSpace(string(summary))) }
	root, err := importer.ForCompiler(token.NewFileSet(), "gc", open).Import(module)
	if err != nil {
		t.Fatal(err)
	}
	l := lister{root: root, seen: map[*types.Named]bool{}}
	for _, name := range root.Scope().Names() {
		if object := root.Scope().Lookup(name); object.Exported() {
			l.object(object)
		}
	}
	testenv.Listing(t, "go.txt", l.lines)
}

// lister writes a line for each name that a user can reach, which takes in the
// internal types that the root package aliases or mentions.
type lister struct {
	root  *types.Package
	seen  map[*types.Named]bool
	lines []string
}

func (l *lister) qualify(p *types.Package) string {
	if p == l.root {
		return ""
	}
	return p.Name()
}

func (l *lister) add(format string, args ...any) {
	for i, arg := range args {
		if typ, ok := arg.(types.Type); ok {
			args[i] = types.TypeString(typ, l.qualify)
		}
	}
	l.lines = append(l.lines, fmt.Sprintf(format, args...))
}

func (l *lister) object(object types.Object) {
	switch o := object.(type) {
	case *types.Const:
		l.add("const %s %s = %s", o.Name(), o.Type(), o.Val().ExactString())
	case *types.TypeName:
		if o.IsAlias() {
			l.add("type %s = %s", o.Name(), types.Unalias(o.Type()))
		}
	default:
		l.add("%s", types.ObjectString(o, l.qualify))
	}
	l.reach(object.Type())
}

// reach lists the module's types that are part of typ.
func (l *lister) reach(typ types.Type) {
	switch t := types.Unalias(typ).(type) {
	case *types.Named:
		if p := t.Obj().Pkg(); p != nil && strings.HasPrefix(p.Path(), module) && !l.seen[t.Origin()] {
			l.seen[t.Origin()] = true
			l.named(t.Origin())
		}
		for argument := range t.TypeArgs().Types() {
			l.reach(argument)
		}
	case *types.Signature:
		for v := range t.Params().Variables() {
			l.reach(v.Type())
		}
		for v := range t.Results().Variables() {
			l.reach(v.Type())
		}
		for parameter := range t.TypeParams().TypeParams() {
			l.reach(parameter.Constraint())
		}
	case *types.Map:
		l.reach(t.Key())
		l.reach(t.Elem())
	case interface{ Elem() types.Type }:
		l.reach(t.Elem())
	}
}

func (l *lister) named(t *types.Named) {
	if fields, ok := t.Underlying().(*types.Struct); ok {
		l.add("type %s struct", t)
		for field := range fields.Fields() {
			if field.Exported() {
				l.add("type %s field %s %s", t, field.Name(), field.Type())
			}
			if field.Exported() || field.Embedded() {
				l.reach(field.Type())
			}
		}
	} else {
		l.add("type %s %s", t, t.Underlying())
		l.reach(t.Underlying())
	}
	for selection := range types.NewMethodSet(types.NewPointer(t)).Methods() {
		method, receiver := selection.Obj(), "pointer method"
		if !method.Exported() {
			continue
		}
		if types.NewMethodSet(t).Lookup(nil, method.Name()) != nil {
			receiver = "method"
		}
		l.add("type %s %s %s %s", t, receiver, method.Name(), method.Type())
		l.reach(method.Type())
	}
}

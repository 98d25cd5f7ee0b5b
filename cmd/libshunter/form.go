package main

import (
	"fmt"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// A form says which operation a block asks for, and where its words belong.
type form struct {
	operation operation
	fields    []field
}

// field is the place of an integer or a bool within arguments. A bool has 0 bytes.
type field struct{ offset, bytes uintptr }

var (
	// forms only grows, so a reader may keep using an old list.
	forms   atomic.Pointer[[]form]
	formsMu sync.Mutex
)

// defineForm returns the number of a new form. Its fields are paths into
// arguments, such as "Dispatch.In.Addr" or "Combine.Biases.0.Bytes".
func defineForm(name string, paths []string) (int, error) {
	f := form{operation: operations[name]}
	if f.operation == nil {
		return 0, fmt.Errorf("there is no operation %q", name)
	}
	for _, path := range paths {
		place, ok := findField(path)
		if !ok {
			return 0, fmt.Errorf("%q is not a number among the arguments of a call", path)
		}
		f.fields = append(f.fields, place)
	}
	formsMu.Lock()
	defer formsMu.Unlock()
	var all []form
	if old := forms.Load(); old != nil {
		all = *old
	}
	all = append(all, f)
	forms.Store(&all)
	return len(all) - 1, nil
}

func findField(path string) (field, bool) {
	t, offset := reflect.TypeFor[arguments](), uintptr(0)
	for name := range strings.SplitSeq(path, ".") {
		switch t.Kind() {
		case reflect.Struct:
			member, ok := t.FieldByName(name)
			if !ok || !member.IsExported() || len(member.Index) != 1 {
				return field{}, false
			}
			t, offset = member.Type, offset+member.Offset
		case reflect.Array:
			if len(name) != 1 || int(name[0]-'0') >= t.Len() {
				return field{}, false
			}
			t, offset = t.Elem(), offset+uintptr(name[0]-'0')*t.Elem().Size()
		default:
			return field{}, false
		}
	}
	switch t.Kind() {
	case reflect.Bool:
		return field{offset, 0}, true
	case reflect.Uint8, reflect.Int, reflect.Int32, reflect.Int64, reflect.Uint32, reflect.Uint64, reflect.Uintptr:
		return field{offset, t.Size()}, true
	default:
		return field{}, false
	}
}

// read fills a, which must be on the heap, from a block, and returns its operation.
func (a *arguments) read(block mem.Ptr[int64]) operation {
	f := &(*forms.Load())[*block.At(0)]
	*a = arguments{}
	a.Queue.Lasting = true // PyTorch never destroys a stream.
	base := mem.Of(mem.BytesOf(a))
	for i, word := range block.Add(1).Slice(len(f.fields)) {
		switch at := base.Add(int64(f.fields[i].offset)); f.fields[i].bytes {
		case 0:
			*mem.At[bool](at) = word != 0
		case 1:
			*mem.At[uint8](at) = uint8(word)
		case 4:
			*mem.At[int32](at) = int32(word)
		default:
			*mem.At[int64](at) = word
		}
	}
	return f.operation
}

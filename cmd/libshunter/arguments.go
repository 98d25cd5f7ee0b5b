package main

import (
	"reflect"
	"regexp"
	"strconv"
	"strings"

	"github.com/shunter-ep/shunter/internal/device"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
	"github.com/shunter-ep/shunter/internal/sys/mem"
)

// arguments holds the arguments of all operations. After a change to it, or to a
// structure within it, run make generate to update the Python module.
type arguments struct {
	// Operation is an index into operations.
	Operation int
	Group     int64
	Queue     device.Queue
	engine.StoredPlan

	Layout   engine.DispatchLayout
	Reading  engine.MapReading
	Routing  engine.Routing
	Dispatch engine.Dispatch
	Combine  engine.Combine
	// Dense says that the call will write all of its output, which may be new memory.
	Dense bool
	// Shared is the shared buffer to make, or the one that holds a combine's rows.
	Shared mem.Span
	// ExpertRows is host memory, in which a count puts an int32 for each local expert.
	ExpertRows mem.Span

	// Serial names the call to receive.
	Serial uint64
	// Kind and Reason describe a refusal. Reason is text in host memory.
	Kind   layout.Kind
	Reason mem.Span

	Install    installation
	Placing    engine.Placing
	Membership membership

	// block is the caller's copy of these arguments.
	block mem.Ptr[int64]
}

// A field is an integer or a bool within arguments, and takes one word of a block.
type field struct {
	offset uint32
	bytes  uint8
	isBool bool
}

// fields lists the words of a block in order, and fieldNames has their names in Python.
// For example, Dispatch.OutIDs.Addr is dispatch_out_ids_addr.
var fields, fieldNames = listFields()

func listFields() (list []field, names []string) {
	wordBreak := regexp.MustCompile(`([a-z])([A-Z])`)
	var walk func(t reflect.Type, offset uintptr, path string)
	walk = func(t reflect.Type, offset uintptr, path string) {
		switch kind := t.Kind(); {
		case kind == reflect.Struct:
			for i := range t.NumField() {
				if member := t.Field(i); member.Anonymous {
					walk(member.Type, offset+member.Offset, path)
				} else if member.IsExported() {
					walk(member.Type, offset+member.Offset, path+"_"+member.Name)
				}
			}
		case kind == reflect.Array:
			for i := range t.Len() {
				walk(t.Elem(), offset+uintptr(i)*t.Elem().Size(), path+"_"+strconv.Itoa(i))
			}
		case kind >= reflect.Bool && kind <= reflect.Uintptr:
			list = append(list, field{uint32(offset), uint8(t.Size()), kind == reflect.Bool})
			names = append(names, strings.ToLower(wordBreak.ReplaceAllString(path[1:], "${1}_$2")))
		}
	}
	walk(reflect.TypeFor[arguments](), 0, "")
	return list, names
}

// read fills a, which must be on the heap, from a block.
func (a *arguments) read(block mem.Ptr[int64]) {
	*a = arguments{block: block}
	base := mem.Of(mem.BytesOf(a))
	for i, word := range block.Slice(len(fields)) {
		if word == 0 {
			continue
		}
		switch f, at := fields[i], base.Add(int64(fields[i].offset)); {
		case f.isBool:
			*mem.At[bool](at) = true
		case f.bytes == 1:
			*mem.At[uint8](at) = uint8(word)
		case f.bytes == 2:
			*mem.At[int16](at) = int16(word)
		case f.bytes == 4:
			*mem.At[int32](at) = int32(word)
		default:
			*mem.At[int64](at) = word
		}
	}
	a.Queue.Lasting = true // PyTorch never destroys a stream.
}

// writeSizes copies a's fields of 32 and 64 bits back to its block. The caller reads
// a plan's sizes from there.
func (a *arguments) writeSizes() {
	base, words := mem.Of(mem.BytesOf(a)), a.block.Slice(len(fields))
	for i, f := range fields {
		switch at := base.Add(int64(f.offset)); f.bytes {
		case 4:
			words[i] = int64(*mem.At[int32](at))
		case 8:
			words[i] = *mem.At[int64](at)
		}
	}
}

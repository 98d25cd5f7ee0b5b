package layout

import (
	"reflect"
	"strconv"
	"testing"
)

// fixedFields sets each field that has the tag simple to its constant, and returns those fields.
func fixedFields(t *testing.T, v reflect.Value, fields map[string]reflect.Value) map[string]reflect.Value {
	for field, value := range v.Fields() {
		if tag, ok := field.Tag.Lookup("simple"); ok {
			constant, err := strconv.ParseInt(tag, 10, 32)
			if err != nil {
				t.Fatal(err)
			}
			value.SetInt(constant)
			fields[field.Name] = value
		} else if value.Kind() == reflect.Struct {
			fixedFields(t, value, fields)
		}
	}
	return fields
}

func TestAStepIsSimpleOnlyIfItHasEveryConstant(t *testing.T) {
	var p Params
	fields := fixedFields(t, reflect.ValueOf(&p).Elem(), map[string]reflect.Value{})
	if !p.Simple() || len(fields) == 0 {
		t.Fatalf("the %d constants do not make a step simple", len(fields))
	}
	for name, field := range fields {
		field.SetInt(field.Int() + 1)
		if p.Simple() {
			t.Errorf("a step with another %s is simple", name)
		}
		field.SetInt(field.Int() - 1)
	}
}

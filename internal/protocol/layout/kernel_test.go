package layout

import (
	"reflect"
	"strconv"
	"testing"
)

// fixedFields sets each field that has a build's tag to its constant, and adds it to fields.
func fixedFields(t *testing.T, v reflect.Value, build string, fields map[string]reflect.Value) {
	for field, value := range v.Fields() {
		if tag, ok := field.Tag.Lookup(build); ok {
			constant, err := strconv.ParseInt(tag, 10, 32)
			if err != nil {
				t.Fatal(err)
			}
			value.SetInt(constant)
			fields[v.Type().Name()+"."+field.Name] = value
		} else if value.Kind() == reflect.Struct {
			fixedFields(t, value, build, fields)
		}
	}
}

func TestAStepSuitsABuildOnlyIfItHasEveryConstant(t *testing.T) {
	var p Params
	fields := map[string]reflect.Value{}
	for _, build := range []struct {
		tag   string
		suits func() bool
	}{{"one_node", p.OneNode}, {"simple", p.Simple}} {
		fixedFields(t, reflect.ValueOf(&p).Elem(), build.tag, fields)
		if !build.suits() || len(fields) == 0 {
			t.Fatalf("the %d constants do not make a step %s", len(fields), build.tag)
		}
		for name, field := range fields {
			field.SetInt(field.Int() + 1)
			if build.suits() {
				t.Errorf("a step with another %s is %s", name, build.tag)
			}
			field.SetInt(field.Int() - 1)
		}
	}
}

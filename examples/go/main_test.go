package main

import (
	"strings"
	"testing"
)

func TestTheLayerIsRight(t *testing.T) {
	var out strings.Builder
	if err := run(t.Context(), &out); err != nil {
		t.Fatal(err)
	}
	if !strings.Contains(out.String(), "all 256 tokens are right") {
		t.Fatalf("it printed %q", out.String())
	}
}

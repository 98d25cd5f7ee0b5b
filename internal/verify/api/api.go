// Package api holds the listings of all that users may rely on: the Go and Python
// APIs, the commands' flags, the variables and the JSON fields. Tests compare
// them with the code, and make api rewrites them.
package api

import (
	_ "embed"
	"strings"
)

//go:embed variables.txt
var variables string

// Variables returns the SHUNTER_ variables that users may set, those that only
// Python reads included.
func Variables() []string { return strings.Fields(variables) }

// Package cli has what the commands share in facing a user: kinds of flag, the
// forms of printed text, and a meter of progress.
package cli

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"
)

// NoLimit is the upper bound of a Number that has none.
const NoLimit = math.MaxInt

// Number returns a flag that takes a decimal number from low to high. Its default
// need not lie between them, and so can stand for a flag that was not given.
func Number(n *int, low, high int) pflag.Value { return &number{n, low, high} }

type number struct {
	n         *int
	low, high int
}

func (f *number) String() string { return strconv.Itoa(*f.n) }
func (f *number) Type() string   { return "N" }

func (f *number) Set(text string) error {
	n, err := strconv.Atoi(text)
	switch {
	case err == nil && f.low <= n && n <= f.high:
		*f.n = n
		return nil
	case f.high == NoLimit:
		return fmt.Errorf("it must be a whole number, %d or more", f.low)
	}
	return fmt.Errorf("it must be a whole number from %d to %d", f.low, f.high)
}

// Choice returns a flag that takes one of some names in any letter case, and stores
// it as it is spelt here.
func Choice(chosen *string, names ...string) pflag.Value { return &choice{chosen, names} }

type choice struct {
	chosen *string
	names  []string
}

func (f *choice) String() string { return *f.chosen }
func (f *choice) Type() string   { return "name" }

func (f *choice) Set(text string) error {
	i := slices.IndexFunc(f.names, func(name string) bool { return strings.EqualFold(name, strings.TrimSpace(text)) })
	if i < 0 {
		return errors.New("it must be one of " + strings.Join(f.names, ", "))
	}
	*f.chosen = f.names[i]
	return nil
}

// Path returns a flag that names a file or a directory. It refuses what an unset shell
// variable leaves in a name's place, which is nothing or the next flag.
func Path(name *string) pflag.Value { return (*path)(name) }

type path string

func (f *path) String() string { return string(*f) }
func (f *path) Type() string   { return "path" }

func (f *path) Set(text string) error {
	if text == "" || text[0] == '-' {
		return errors.New("it needs a path, which cannot be empty or begin with -")
	}
	*f = path(text)
	return nil
}

// Paths returns a Path that may be repeated.
func Paths(names *[]string) pflag.Value { return (*paths)(names) }

type paths []string

func (f *paths) String() string { return strings.Join(*f, " ") }
func (f *paths) Type() string   { return "paths" }

func (f *paths) Set(text string) error {
	err := new(path).Set(text)
	if err == nil {
		*f = append(*f, text)
	}
	return err
}

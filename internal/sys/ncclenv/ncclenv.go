// Package ncclenv reads the files in which a site or a user keeps NCCL's variables, so
// that Shunter sees the same settings as NCCL does.
package ncclenv

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
)

const (
	siteFile = "/etc/nccl.conf"
	// NCCL reads this if NCCL_TOPO_FILE is not set.
	virtualTopologyFile = "/var/run/nvidia-topologyd/virtualTopology.xml"
)

// HasTopologyFile reports whether NCCL would take the distances between PCI devices from a
// file. Such a file is for a virtual machine, whose sysfs hides the true distances.
func HasTopologyFile(getenv func(string) string) bool {
	_, err := os.Stat(virtualTopologyFile)
	return getenv("NCCL_TOPO_FILE") != "" || err == nil
}

// A Setting is the value that a file gives to a variable.
type Setting struct{ Value, File string }

// Getenv returns getenv with a fallback: an NCCL_ variable that is not set there gets the
// value that Read finds. The files are read once, at the first such variable.
func Getenv(getenv func(string) string) func(string) string {
	files := sync.OnceValue(func() map[string]Setting { return Read(getenv) })
	return func(name string) string {
		if value := getenv(name); value != "" || !strings.HasPrefix(name, "NCCL_") {
			return value
		}
		return files()[name].Value
	}
}

// Read returns the NCCL_ variables of the file that NCCL_CONF_FILE names, or else of
// ~/.nccl.conf, and then of /etc/nccl.conf. As in NCCL, the first line that sets a
// variable counts, and a file that cannot be read sets nothing.
func Read(getenv func(string) string) map[string]Setting { return read(getenv, siteFile) }

// assignment matches a line, and leaves out a comment at its end.
var assignment = regexp.MustCompile(`(?m)^\x{feff}?(NCCL_\w+)=(.*?)(?:[ \t]#.*)?$`)

func read(getenv func(string) string, siteFile string) map[string]Setting {
	userFile := getenv("NCCL_CONF_FILE")
	if home := getenv("HOME"); userFile == "" && home != "" {
		userFile = filepath.Join(home, ".nccl.conf")
	}
	settings := map[string]Setting{}
	for _, file := range []string{userFile, siteFile} {
		text, _ := os.ReadFile(file)
		for _, match := range assignment.FindAllStringSubmatch(string(text), -1) {
			if _, set := settings[match[1]]; !set {
				settings[match[1]] = Setting{strings.TrimSpace(match[2]), file}
			}
		}
	}
	return settings
}

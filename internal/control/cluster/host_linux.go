package cluster

import (
	"os"
	"strings"
)

// bootID names this run of the kernel, or is empty if that is hidden.
func bootID() string {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return strings.TrimSpace(string(id))
}

// networkID names this network namespace within one boot, or is empty if that is
// hidden.
func networkID() string {
	id, _ := os.Readlink("/proc/self/ns/net")
	return id
}

package cluster

import "golang.org/x/sys/unix"

// bootID names this run of the kernel, or is empty if that is hidden.
func bootID() string {
	id, _ := unix.Sysctl("kern.bootsessionuuid")
	return id
}

// networkID is the same for all processes, since macOS has no namespaces.
func networkID() string { return "host" }

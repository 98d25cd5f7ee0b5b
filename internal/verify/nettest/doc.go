// Package nettest tests the engine across nodes, where that takes more than a
// loopback socket: launchers, network namespaces, real verbs, libfabric and
// links that fail. It holds only tests.
package nettest

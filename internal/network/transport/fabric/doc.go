// Package fabric is the transport over libfabric, for EFA and other providers.
// Each port is a reliable datagram endpoint, and each write carries 4 bytes of
// completion data: the sender's index among the receiver's peers, and the tag.
//
// libfabric's data path consists of inline functions, so this package needs cgo,
// the headers and the build tag "fabric". The library itself is loaded at run time.
package fabric

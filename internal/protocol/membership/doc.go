// Package membership decides which ranks make up a group after a failure, and which
// changes of shared state they all keep. It does no I/O, starts no goroutine and reads no
// clock. Its caller passes in each message and the time. Package cluster does that with
// sockets, and the simulation without.
//
// A [Node] is one rank's part in a view change, which replaces one epoch's set of ranks
// with the next. Every rank keeps a port open for the life of the group. Ranks that want a
// new epoch send a request to the lowest rank whose port answers. That rank is the
// coordinator, whether or not it wants a new epoch itself. It probes the other ranks,
// decides whom to admit, and forwards the messages by which the admitted ranks connect.
// Both ends of a request exchange heartbeats until the epoch is set up, so a rank that
// freezes at any point ends the attempt after [Silence].
//
// A partition can split the group into sides that cannot reach each other. At most one
// side may go on, which [Quorum] ensures by counting one vote for each rank. A rank that
// is running but will not join can resign, which means that it gives up its vote until
// some side admits it. A rank that has resigned or is proven dead is void, and counts for
// no side.
//
// A [Ledger] is one rank's part in the commit of a change, such as a new placement table,
// and in settling a change that a failure has left in doubt.
package membership

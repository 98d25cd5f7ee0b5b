// Package membership decides which ranks make up a group after a failure, and which
// changes of shared state they all keep. It does no I/O, starts no goroutine and reads
// no clock: its caller brings each message and the time, as package cluster does with
// sockets and the simulation does without.
//
// A [Node] is one rank's part in the change of members. Every rank keeps a port open
// for the life of the group. Those that want a new epoch send a request to the lowest
// rank whose port answers. That rank is the coordinator, whether or not it wants a new
// epoch itself. It probes the other ranks, decides whom to admit, and relays the steps
// by which those connect. Both ends of a request exchange heartbeats until the epoch is
// set up, so a rank that freezes at any point ends the attempt after [Silence].
//
// A [Ledger] is one rank's part in the commit of a change, such as a new placement
// table, and in the settling of one that a failure has left in doubt.
package membership

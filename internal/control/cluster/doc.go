// Package cluster is the control plane: it brings the ranks of a group together,
// finds out which of them share a node, and tells each when another has gone. It
// never carries rows.
//
// [Join] meets the other ranks at a rendezvous address or through the caller's
// all-gather, and uses either only to exchange addresses. From then on each rank
// listens on one ephemeral TCP port and one Unix socket, and holds about seven
// connections whatever the group's size:
//
//   - A tree carries the messages of collective calls.
//   - A ring joins each rank to the next that is still there, and is mended when
//     one goes or freezes.
//
// News of a rank (it is waiting in a call, has closed or has died) floods both,
// so it depends on no one rank. A broken connection counts as the death of the
// rank at its other end. Each rank sends a heartbeat a second to the one before it
// in the ring, and is [Silent] from the third that it misses until it runs again.
// Silence alone fails nothing.
//
// Beside the collective calls there are roll calls ([Member.Answer]) and notices
// ([Member.Announce]). They flood as news does, and so work whichever ranks have
// gone or frozen.
//
// [Local] makes a whole group for the goroutines of one process. Its members
// write straight to the state that the connections would keep in step.
//
// Every rank must make the same collective calls in the same order, one at a
// time. A call that fails for a late rank leaves the group usable. Once a rank
// has gone, collective calls fail and name it.
//
// [Member.Regroup] then begins the group's next epoch, with fresh members for the
// ranks that go on. They keep their numbers, and collective calls skip the lost
// ones. For that each rank has a door, a second port that stays open through all
// epochs: a closed door proves a death, and a silent one does not. Package
// membership has the protocol that is spoken there.
package cluster

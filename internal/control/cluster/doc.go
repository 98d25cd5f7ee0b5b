// Package cluster is the control plane. It brings the ranks of a group together, finds out
// which of them share a node, and tells each rank when another has gone. It never carries
// rows. The files are named for its parts.
//
// # Bootstrap
//
// [Join] finds the other ranks at a rendezvous address or through the caller's all-gather,
// and uses either one only to exchange addresses. [Local] instead makes a whole group for
// the goroutines of one process, whose members share their state and need no connections.
//
// # Gossip
//
// After Join, each rank holds about seven TCP connections, whatever the group's size.
// Together they are the mesh:
//
//   - A tree carries the messages of collective calls.
//   - A ring joins each rank to the next one. It is repaired when a rank goes or freezes.
//
// To get past ranks that are silent or late for a status poll, a rank dials up to 16 extra
// links. It drops them once a nearer rank has responded for a second.
//
// A rank's status says whether it is waiting in a call, has closed or has died. Each rank
// forwards a new status over all its connections, so that its delivery depends on no
// single rank. Status polls ([Member.Answer]), notices ([Member.Announce]) and evictions
// ([Member.Evict]) travel in the same way.
//
// A broken connection counts as the death of the rank at its other end, unless that rank
// dialled it as an extra link. Each rank also sends one heartbeat a second to the rank before
// it in the ring. After three missed heartbeats it is [Silent] until it runs again. Silence
// alone fails nothing.
//
// # Collective calls
//
// Every rank must make the same collective calls in the same order, one at a time. A call
// that fails because a rank is late leaves the group usable. Once a rank has gone,
// collective calls fail and name it.
//
// # Epochs
//
// [Member.Regroup] begins the group's next epoch, with new members for the ranks that go
// on. They keep their numbers, and collective calls skip the lost ranks. For this view
// change each rank has a listener, which is a second TCP port that stays open through all
// epochs. A listener that refuses connections proves that its rank has ended, while one
// that does not answer proves nothing. Package membership has the protocol that the
// listeners speak.
package cluster

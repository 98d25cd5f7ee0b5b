package bench

import (
	"slices"

	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/verify/reference"
)

// rowCounts counts the tokens that a rank has, and the rows that a routing brings it.
type rowCounts struct {
	tokens, rows int64
	// peers counts each token that another rank of the node holds, and nodes each that
	// this rank sends to another node. peerChoices and nodeChoices count their choices.
	peers, nodes, peerChoices, nodeChoices int64
	// sentPeers and sentChoices count what this rank holds for the others of its node.
	sentPeers, sentChoices int64
}

// countRows returns the counts of each rank.
func countRows(l *reference.Layer, topology *round.Topology) []rowCounts {
	all, token := make([]rowCounts, l.Ranks), int64(0)
	rankSeen, nodeSeen := make([]int64, l.Ranks), make([]int64, topology.Nodes())
	for source, ids := range l.IDs {
		from := &all[source]
		for choices := range slices.Chunk(ids, l.TopK) {
			token, from.tokens = token+1, from.tokens+1
			for _, id := range choices {
				rank := l.RankOf(id)
				if rank < 0 {
					continue
				}
				node := topology.Node[rank]
				to, via := &all[rank], &all[topology.Via(source, node)]
				newRank, newNode := count(rankSeen[rank] != token), count(nodeSeen[node] != token)
				peer, far := count(via != to), count(topology.Node[source] != node)
				rankSeen[rank], nodeSeen[node] = token, token
				to.rows += newRank | count(l.ByExpert)
				to.peers, to.peerChoices = to.peers+peer*newRank, to.peerChoices+peer
				via.sentPeers, via.sentChoices = via.sentPeers+peer*newRank, via.sentChoices+peer
				from.nodes, from.nodeChoices = from.nodes+far*newNode, from.nodeChoices+far
			}
		}
	}
	return all
}

// total adds up the counts of all ranks.
func total(all []rowCounts) (t rowCounts) {
	for _, one := range all {
		t.tokens, t.rows, t.peers, t.nodes = t.tokens+one.tokens, t.rows+one.rows, t.peers+one.peers, t.nodes+one.nodes
		t.peerChoices, t.nodeChoices = t.peerChoices+one.peerChoices, t.nodeChoices+one.nodeChoices
	}
	return t
}

func count(yes bool) int64 {
	if yes {
		return 1
	}
	return 0
}

// ideal holds the fewest bytes that a call can move.
type ideal struct {
	// memory reads each input row once and writes each output row once.
	memory, peer, network int64
	// perExpert sends a row over the network for every remote choice.
	perExpert int64
	// toSlots is what the ranks of one node write to slots, from which others then read peer.
	toSlots int64
}

func (j *job) idealDispatch(t rowCounts) ideal {
	in, inScales := j.inputBytes()
	sent, scales := j.sentBytes()
	row := int64(sent + 4*scales)
	whole := row + int64(j.TopK)*(8+4*count(!j.LateWeights))
	return ideal{t.tokens*int64(in+4*inScales) + t.rows*row, t.peers * whole, t.nodes * whole, t.nodeChoices * row, min(t.tokens, t.peers) * whole}
}

func (j *job) idealCombine(t rowCounts) ideal {
	row := 2 * int64(j.Hidden)
	if j.LateWeights {
		t.peers = t.peerChoices
	}
	if j.forwards() {
		t.nodes = t.nodeChoices
	}
	return ideal{(t.tokens + t.rows) * row, t.peers * row, t.nodes * row, t.nodeChoices * row, t.peers * row}
}

package bench

import (
	"slices"

	"github.com/shunter-ep/shunter/internal/protocol/round"
	"github.com/shunter-ep/shunter/internal/verify/reference"
)

// trips counts the rows that a routing moves, over all ranks.
type trips struct {
	tokens, rows int64
	// peers and nodes count each token once for every rank of a node, other than
	// the one that holds it there, and for every other node that it goes to.
	// peerChoices and nodeChoices count each of its choices instead.
	peers, nodes, peerChoices, nodeChoices int64
}

func countTrips(l *reference.Layer, topology *round.Topology) (t trips) {
	rankSeen, nodeSeen := make([]int64, l.Ranks), make([]int64, topology.Nodes())
	for source, ids := range l.IDs {
		for choices := range slices.Chunk(ids, l.TopK) {
			t.tokens++
			for _, id := range choices {
				rank := l.RankOf(id)
				if rank < 0 {
					continue
				}
				node := topology.Node[rank]
				newRank, newNode := count(rankSeen[rank] != t.tokens), count(nodeSeen[node] != t.tokens)
				peer, far := count(topology.Via(source, node) != rank), count(topology.Node[source] != node)
				rankSeen[rank], nodeSeen[node] = t.tokens, t.tokens
				t.rows += newRank | count(l.ByExpert)
				t.peers, t.peerChoices = t.peers+peer*newRank, t.peerChoices+peer
				t.nodes, t.nodeChoices = t.nodes+far*newNode, t.nodeChoices+far
			}
		}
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
}

func (j *job) idealDispatch(t trips) ideal {
	in, inScales := j.inputBytes()
	sent, scales := j.sentBytes()
	row := int64(sent + 4*scales)
	whole := row + int64(j.TopK)*(8+4*count(!j.LateWeights))
	return ideal{t.tokens*int64(in+4*inScales) + t.rows*row, t.peers * whole, t.nodes * whole, t.nodeChoices * row}
}

func (j *job) idealCombine(t trips) ideal {
	row := 2 * int64(j.Hidden)
	if j.LateWeights {
		t.peers, t.nodes = t.peerChoices, t.nodeChoices
	}
	return ideal{(t.tokens + t.rows) * row, t.peers * row, t.nodes * row, t.nodeChoices * row}
}

package report

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/shunter-ep/shunter/internal/observe/trace"
	"github.com/shunter-ep/shunter/internal/protocol/layout"
)

const us = int64(time.Microsecond)

// model works out the traces of a group of GPUs, with nodes of equal size and two
// rails per link. Its clocks start anywhere, and differ in speed by 100 in a million.
type model struct {
	nodes, nodeSize, layers int
	// These add time to a rank's experts, to a rail's writes, and to a link's
	// messages after they are written. rows is an expert's load.
	rankNs func(rank, layer int) int64
	railNs func(sender, peer, rail int) int64
	linkNs func(sender, peer int) int64
	rows   func(expert int) int32
	// hot, if not nil, gives the expert that has 7 times its rows in a layer.
	hot func(layer int) int
	// named, if not 0, is the number of layers in a step, by which dispatches name theirs.
	named int
	seed  uint64
}

const (
	modelExperts = 4
	modelRows    = 100
)

func (m model) ranks() int { return m.nodes * m.nodeSize }

func (m model) peers(rank int) (peers []int) {
	for peer := rank % m.nodeSize; peer < m.ranks(); peer += m.nodeSize {
		if peer != rank {
			peers = append(peers, peer)
		}
	}
	return peers
}

func (m model) filled() model {
	if m.rankNs == nil {
		m.rankNs = func(_, _ int) int64 { return 0 }
	}
	if m.railNs == nil {
		m.railNs = func(_, _, _ int) int64 { return 0 }
	}
	if m.linkNs == nil {
		m.linkNs = func(_, _ int) int64 { return 0 }
	}
	if m.rows == nil {
		m.rows = func(expert int) int32 { return modelRows + int32(expert*7%11) - 5 }
	}
	return m
}

func (m model) traces() []*trace.Trace {
	m = m.filled()
	random := rand.New(rand.NewPCG(1+m.seed, 2))
	header := trace.Header{Group: "model", Device: "cuda", Transport: "verbs", Sharing: 1, Written: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)}
	for rank := range m.ranks() {
		header.Nodes, header.Hosts = append(header.Nodes, rank/m.nodeSize), append(header.Hosts, fmt.Sprint("node", rank/m.nodeSize))
	}
	traces, now := make([]*trace.Trace, m.ranks()), make([]int64, m.ranks())
	for rank := range traces {
		header.Rank = rank
		traces[rank] = &trace.Trace{Header: header, Received: slices.Repeat([]int64{1 << 20}, m.ranks())}
		for _, peer := range m.peers(rank) {
			for rail := range 2 {
				traces[rank].Rails = append(traces[rank].Rails, trace.Rail{Peer: peer, Rail: rail, Name: fmt.Sprintf("mlx5_%d:1 to mlx5_%[1]d:1", rail), Bytes: 1 << 30})
			}
		}
	}
	for n := range 2 * m.layers {
		m.round(random, traces, now, n)
	}
	for _, t := range traces {
		start, drift := random.Int64N(1e15), 1+1e-4*(random.Float64()-0.5)
		for _, round := range t.Rounds {
			for i := range round.Steps {
				round.Steps[i].BeginNs = start + int64(drift*float64(round.Steps[i].BeginNs))
			}
		}
	}
	return traces
}

// round adds a dispatch or a combine, whose numbers wrap. now has each rank's time.
func (m model) round(random *rand.Rand, traces []*trace.Trace, now []int64, n int) {
	kind, send, finish := "dispatch", trace.Pack, trace.Deliver
	if n%2 == 1 {
		kind, send, finish = "combine", trace.Return, trace.Sum
	}
	about := func(ns int64) int64 { return ns + random.Int64N(ns/10) }
	for rank, t := range traces {
		round := trace.Round{Number: uint32(n - 6), Kind: kind}
		load := &trace.Load{Experts: modelExperts * m.ranks(), First: layout.FirstOf(rank, m.ranks(), modelExperts*m.ranks())}
		workNs := m.rankNs(rank, n/2)
		for local := range modelExperts {
			load.Rows = append(load.Rows, m.rows(load.First+local))
			if m.hot != nil && m.hot(n/2) == load.First+local {
				load.Rows[local] *= 7
			}
			workNs += us * int64(load.Rows[local])
		}
		if m.named > 0 {
			load.Layer = new(n / 2 % m.named)
		}
		if kind == "dispatch" {
			round.Load, workNs = load, 300*us
		}
		step := trace.Step{Name: send, BeginNs: now[rank] + about(workNs), Ns: about(100 * us)}
		round.Steps, now[rank] = []trace.Step{step}, step.EndNs()
		for _, rail := range t.Rails {
			round.Sent = append(round.Sent, trace.Sent{Peer: rail.Peer, Rail: rail.Rail, Bytes: 1 << 20, Ns: about(50*us) + m.railNs(rank, rail.Peer, rail.Rail)})
		}
		t.Rounds = append(t.Rounds, round)
	}
	arrival := func(source, relay int) int64 {
		if source/m.nodeSize == relay/m.nodeSize {
			return now[source]
		}
		return now[source] + 60*us + m.linkNs(source, relay) + max(m.railNs(source, relay, 0), m.railNs(source, relay, 1))
	}
	for rank, t := range traces {
		round, wait := &t.Rounds[n], trace.Step{Name: trace.Wait, BeginNs: now[rank]}
		for source := range traces {
			if ns := arrival(source, rank-rank%m.nodeSize+source%m.nodeSize) - now[rank]; ns > wait.Ns {
				wait.Ns, wait.Last = ns, &source
			}
		}
		for _, peer := range m.peers(rank) {
			round.Lags = append(round.Lags, trace.Lag{Peer: peer, Ns: arrival(peer, rank) - now[rank]})
		}
		round.Steps = append(round.Steps, wait, trace.Step{Name: finish, BeginNs: wait.EndNs(), Ns: about(120 * us)})
	}
	for rank, t := range traces {
		now[rank] = t.Rounds[n].Steps[2].EndNs()
	}
}

func groupOf(traces []*trace.Trace) *group { return newGroup(traces[0].Header, traces) }

// save writes traces into a new directory, and returns it with the files' paths.
func save(t *testing.T, traces []*trace.Trace) (dir string, paths []string) {
	dir = t.TempDir()
	for _, tr := range traces {
		path, err := tr.Save(dir)
		must(t, err)
		paths = append(paths, path)
	}
	return dir, paths
}

// only gives ns where a condition holds.
func only(holds bool, ns int64) int64 {
	if holds {
		return ns
	}
	return 0
}

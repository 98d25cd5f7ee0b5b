package doctor

import (
	"cmp"
	"context"
	"slices"

	"github.com/shunter-ep/shunter/internal/command/support/cli"
	"github.com/shunter-ep/shunter/internal/control/cluster"
	"github.com/shunter-ep/shunter/internal/network/transport"
	"github.com/shunter-ep/shunter/internal/network/transport/choose"
	"github.com/shunter-ep/shunter/internal/protocol/round"
)

// maxConnectFailures is the number of peers that a rank may fail to connect to, without one
// success, before the rest go untried. Each failure takes as long as linkTimeout.
const maxConnectFailures = 3

// pair is two linked ranks, the lower first.
type pair [2]int

func pairOf(a, b int) pair { return pair{min(a, b), max(a, b)} }

// linkProbe measures the links between nodes. A rank is connected to one peer at a
// time, so that a failure names its link and leaves the others to be measured.
type linkProbe struct {
	*checker
	choice     *choose.Choice
	setUpGroup *setUpGroup
	region     transport.Region
	// failures and successes count each rank's connections.
	failures, successes map[int]int
}

// run is collective, and gives every rank all the links.
func (s *linkProbe) run(ctx context.Context, topology *round.Topology) ([]link, error) {
	s.failures, s.successes = map[int]int{}, map[int]int{}
	var pairs []pair
	for rank := range s.launcher.Size {
		for _, peer := range topology.Linked(rank) {
			if rank < peer {
				pairs = append(pairs, pair{rank, peer})
			}
		}
	}
	s.progress("measuring the links of %s of ranks", cli.Count(len(pairs), "pair"))
	links, err := s.measure(ctx, schedule(pairs, func(rank int) int { return rank }))
	if err != nil {
		return links, err
	}
	// A link that was slow by chance, or beside others on its port, gets a second
	// try, with its hosts to itself.
	hosts := s.hosts()
	markSlow(links, hosts)
	suspects := map[pair]bool{}
	for _, l := range links {
		suspects[pairOf(l.From, l.To)] = suspects[pairOf(l.From, l.To)] || l.Slow
	}
	pairs = slices.DeleteFunc(pairs, func(p pair) bool { return !suspects[p] })
	again, err := s.measure(ctx, schedule(pairs, func(rank int) string { return hosts[rank] }))
	rates := map[[3]int]float64{}
	for _, l := range again {
		rates[[3]int{l.From, l.To, l.Rail}] = l.GBps
	}
	for i, l := range links {
		if l.Slow {
			links[i].GBps = max(l.GBps, rates[[3]int{l.From, l.To, l.Rail}])
			links[i].Slow = links[i].GBps < slowShare*l.usual
		}
	}
	return links, err
}

// schedule divides pairs into turns, so that no two pairs of a turn need the same resource,
// such as a rank or a host.
func schedule[S comparable](pairs []pair, resource func(rank int) S) (turns [][]pair) {
	type use struct {
		turn     int
		resource S
	}
	busy := map[use]bool{}
	for _, p := range pairs {
		turn, a, b := 0, resource(p[0]), resource(p[1])
		for busy[use{turn, a}] || busy[use{turn, b}] {
			turn++
		}
		if turn == len(turns) {
			turns = append(turns, nil)
		}
		turns[turn] = append(turns[turn], p)
		busy[use{turn, a}], busy[use{turn, b}] = true, true
	}
	return turns
}

func (s *linkProbe) measure(ctx context.Context, turns [][]pair) (links []link, err error) {
	for _, turn := range turns {
		turn = slices.DeleteFunc(turn, func(p pair) bool {
			lost := func(rank int) bool { return s.failures[rank] >= maxConnectFailures && s.successes[rank] == 0 }
			return lost(p[0]) || lost(p[1])
		})
		// Set-up fails for all if it fails for one, so the rest then try without it.
		for len(turn) > 0 {
			var found []link
			if found, turn, err = s.measureTurn(ctx, turn); err != nil {
				return links, err
			}
			links = append(links, found...)
		}
	}
	return links, nil
}

// measureTurn is collective, and connects and measures the pairs of a turn. If some fail
// to connect, it returns those as dead links, and the others as left.
func (s *linkProbe) measureTurn(ctx context.Context, turn []pair) (links []link, left []pair, err error) {
	self := s.launcher.Rank
	var peers []int
	for _, p := range turn {
		if i := slices.Index(p[:], self); i >= 0 {
			peers = []int{p[1-i]}
		}
	}
	s.setUpGroup.own = nil
	endpoint, failed := s.choice.Connect(ctx, peers, []transport.Region{s.region})
	if failed != nil {
		return s.findUnconnected(ctx, turn, failed)
	}
	defer endpoint.Close()
	if s.wrap != nil {
		endpoint = s.wrap(endpoint)
	}
	p := &prober{Endpoint: endpoint, linkTimeout: s.linkTimeout}
	// The lower rank of a pair sends first, while the other answers.
	for side := range 2 {
		if slices.ContainsFunc(turn, func(p pair) bool { return p[side] == self }) {
			for rail := range endpoint.Rails(peers[0]) {
				l, err := p.measure(ctx, peers[0], rail)
				l.Kind, l.From, l.Error = s.choice.Name, self, s.describe(err)
				links = append(links, l)
			}
		}
		if err := p.answerDuring(func() error { return s.barrier(ctx) }); err != nil {
			return nil, nil, err
		}
	}
	for _, p := range turn {
		s.successes[p[0]]++
		s.successes[p[1]]++
	}
	all, err := cluster.Gather(ctx, s.member, links)
	return slices.Concat(all...), nil, err
}

// findUnconnected is collective, and finds the pairs for which a turn failed to connect.
func (s *linkProbe) findUnconnected(ctx context.Context, turn []pair, failed error) (dead []link, left []pair, err error) {
	causes, err := cluster.Gather(ctx, s.member, s.describe(s.setUpGroup.own))
	if err != nil {
		return nil, nil, err
	}
	// If no rank of a pair is at fault, none of them can be connected.
	common := ""
	if !slices.ContainsFunc(turn, func(p pair) bool { return causes[p[0]]+causes[p[1]] != "" }) {
		common = s.describe(failed)
	}
	for _, p := range turn {
		cause := cmp.Or(causes[p[0]], causes[p[1]], common)
		if cause == "" {
			left = append(left, p)
			continue
		}
		s.failures[p[0]]++
		s.failures[p[1]]++
		dead = append(dead, link{Kind: s.choice.Name, From: p[0], To: p[1], Rail: unknownRail, Error: cause})
	}
	return dead, left, nil
}

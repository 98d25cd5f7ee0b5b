package doctor

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/shunter-ep/shunter/internal/command/support/cli"
)

const (
	// A link is slow below this share of the usual rate of its like.
	slowShare = 0.5
	// unknownRail is the rail of a pair that could not be connected.
	unknownRail = -1
)

// link is one direction of one rail, or of a pair of GPUs.
type link struct {
	Kind        string  `json:"kind"`
	From        int     `json:"from"`
	To          int     `json:"to"`
	Rail        int     `json:"rail"`
	FromPort    string  `json:"from_port,omitempty"`
	ToPort      string  `json:"to_port,omitempty"`
	GBps        float64 `json:"gbps"`
	RoundTripUs float64 `json:"round_trip_us,omitempty"`
	Slow        bool    `json:"slow,omitempty"`
	Error       string  `json:"error,omitempty"`

	// usual is the rate with which it was compared.
	usual float64
}

func (l link) route() string {
	if l.Rail == unknownRail {
		return fmt.Sprintf("in connecting ranks %d and %d", l.From, l.To)
	}
	text := fmt.Sprintf("from rank %d to rank %d", l.From, l.To)
	if l.Kind != peerKind {
		text += fmt.Sprint(" on rail ", l.Rail)
	}
	return text
}

func (e *checker) hosts() []string {
	hosts := make([]string, len(e.infos))
	for rank, c := range e.infos {
		hosts[rank] = c.Host
	}
	return hosts
}

// markSlow compares each link with those that are like it: within a host, or
// between two. The usual rate is their upper quartile, since one slow host of
// three slows most links.
func markSlow(links []link, hosts []string) {
	rates := map[bool][]float64{}
	for _, l := range links {
		if within := hosts[l.From] == hosts[l.To]; l.Error == "" {
			rates[within] = append(rates[within], l.GBps)
		}
	}
	for _, like := range rates {
		slices.Sort(like)
	}
	for i := range links {
		if l := &links[i]; l.Error == "" {
			like := rates[hosts[l.From] == hosts[l.To]]
			l.usual = like[len(like)*3/4]
			l.Slow = l.GBps < slowShare*l.usual
		}
	}
}

// end is where links meet: a port of a host, or a rank if the port is unknown.
type end struct{ host, port string }

func (p end) String() string { return p.port + " on " + p.host }

func (l link) ends(hosts []string) (from, to end) {
	return end{hosts[l.From], cmp.Or(l.FromPort, fmt.Sprint("rank ", l.From))}, end{hosts[l.To], cmp.Or(l.ToPort, fmt.Sprint("rank ", l.To))}
}

// judgeLinks has rank 0 keep marked links of one kind, and report on them.
func (e *checker) judgeLinks(links []link) {
	if e.launcher.Rank != 0 || len(links) == 0 {
		return
	}
	hosts := e.hosts()
	e.links = append(e.links, links...)
	var rates []float64
	alive := map[pair]bool{}
	for _, l := range links {
		if l.Error == "" {
			rates, alive[pairOf(l.From, l.To)] = append(rates, l.GBps), true
		}
	}
	if slices.Sort(rates); len(rates) > 0 {
		e.add(fine, "links", e.everyone(), fmt.Sprintf("%s, each direction apart: %.3g to %.3g GB/s, with a median of %.3g",
			cli.Count(len(rates), links[0].Kind+" link"), rates[0], rates[len(rates)-1], rates[len(rates)/2]), "")
	}
	for _, c := range locateFaults(links, hosts, func(l link) bool { return l.Error != "" }) {
		// Whether a job survives the loss of one rail of several is for set-up to say.
		severity := warning
		if slices.ContainsFunc(c.links, func(l link) bool { return !alive[pairOf(l.From, l.To)] }) {
			severity = failure
		}
		e.add(severity, "links", c.ranks, fmt.Sprintf("%s is dead: %s, %s", c.name, c.links[0].route(), c.links[0].Error), linkFix(c.links[0]))
	}
	for _, c := range locateFaults(links, hosts, func(l link) bool { return l.Slow }) {
		worst := slices.MinFunc(c.links, func(a, b link) int { return cmp.Compare(a.GBps, b.GBps) })
		e.add(warning, "links", c.ranks, fmt.Sprintf("%s is slow: %.3g GB/s %s, where %.3g is usual", c.name, worst.GBps, worst.route(), worst.usual), linkFix(worst))
	}
}

func linkFix(l link) string {
	switch {
	case l.Kind == peerKind:
		return "Look at nvidia-smi nvlink --status and nvidia-smi topo -m, and for other work on these GPUs."
	case l.Kind == "tcp" && l.Error != "":
		return "Check the firewall, the routes and the MTU there. NCCL_SOCKET_IFNAME chooses another interface."
	case l.Kind == "tcp":
		return "Check the interface's speed and errors with ethtool, and look for other work on that host."
	case l.Error != "":
		return "Check the cable, the switch port, the MTU and the GID's route, or leave the port out with NCCL_IB_HCA."
	}
	return "Check the cable, the port's error counters, its PCIe link and NCCL_IB_TC, or leave the port out with NCCL_IB_HCA."
}

// fault is an end or a path, with the bad links that it explains.
type fault struct {
	name  string
	ranks []int
	links []link
}

// locateFaults explains the bad links. An end is to blame if it has bad links with
// every other end that it meets, and those are several. What is left is blamed
// on the paths between two ends.
func locateFaults(links []link, hosts []string, bad func(link) bool) (found []fault) {
	// pairs says for each two ends whether a link between them is bad.
	pairs := map[end]map[end]bool{}
	var left []link
	for _, l := range links {
		from, to := l.ends(hosts)
		addPair(pairs, from, to, bad(l))
		// A pair that never connected has ranks for its ends, and any other link of such a rank shows that it is not at fault.
		if l.Rail != unknownRail {
			from, to = link{From: l.From, To: l.To}.ends(hosts)
			addPair(pairs, from, to, false)
		}
		if bad(l) {
			left = append(left, l)
		}
	}
	widestFirst := func(a, b end) int {
		return cmp.Or(len(pairs[b])-len(pairs[a]), strings.Compare(a.String(), b.String()))
	}
	for _, suspect := range slices.SortedFunc(maps.Keys(pairs), widestFirst) {
		if len(pairs[suspect]) < 2 || slices.Contains(slices.Collect(maps.Values(pairs[suspect])), false) {
			continue
		}
		c := fault{name: suspect.String() + ", whatever the peer,"}
		left = slices.DeleteFunc(left, func(l link) bool {
			switch from, to := l.ends(hosts); suspect {
			case from:
				c.ranks = union(c.ranks, []int{l.From})
			case to:
				c.ranks = union(c.ranks, []int{l.To})
			default:
				return false
			}
			c.links = append(c.links, l)
			return true
		})
		if c.links != nil {
			found = append(found, c)
		}
	}
	index := map[string]int{}
	for _, l := range left {
		from, to := l.ends(hosts)
		a, b := from.String(), to.String()
		name := fmt.Sprintf("the link between %s and %s", min(a, b), max(a, b))
		if _, seen := index[name]; !seen {
			index[name], found = len(found), append(found, fault{name: name})
		}
		c := &found[index[name]]
		c.ranks, c.links = union(c.ranks, []int{l.From, l.To}), append(c.links, l)
	}
	return found
}

func addPair(pairs map[end]map[end]bool, a, b end, bad bool) {
	if a == b {
		return
	}
	for _, ends := range [][2]end{{a, b}, {b, a}} {
		if pairs[ends[0]] == nil {
			pairs[ends[0]] = map[end]bool{}
		}
		pairs[ends[0]][ends[1]] = pairs[ends[0]][ends[1]] || bad
	}
}

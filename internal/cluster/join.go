package cluster

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"sync"

	"github.com/shunter-ep/shunter/internal/auth"
	"github.com/shunter-ep/shunter/internal/netif"
)

// protocolVersion changes with any message that follows the introductions.
const protocolVersion = "2"

// processID tells this process from all others, whatever their PID namespaces.
var processID = sync.OnceValue(rand.Text)

// Join takes three steps, in each of which every rank sends all others one of
// these messages, as JSON. A rank that fails says so in Failure and keeps step,
// so that all report the same cause.
type (
	// An introduction says who and where a rank is.
	introduction struct {
		Rank          int
		Host, Domain  string
		Boot, Network string
		Process       string
		Settings      map[string]string
		Contact       netip.Addr // An address of rank 0, if this rank knows one.
		Nonce         string     // From rank 0: it makes the group's secret.
		Failure       string
	}
	// An endpoint says where a rank listens.
	endpoint struct {
		Control netip.AddrPort
		Counter string
		Failure string
	}
	// A report says that a rank has its links, and whom it can share memory with.
	report struct {
		Lowest  int // The lowest rank whose counter it reaches.
		Failure string
	}
)

// Join makes this process, or this goroutine, one rank of a group. It returns
// once all ranks have come. A group of one needs neither Addr nor AllGather.
func Join(ctx context.Context, cfg Config) (*Member, error) {
	m, err := join(ctx, cfg)
	if err != nil {
		return nil, fmt.Errorf("join the group: %w", err)
	}
	return m, nil
}

func join(ctx context.Context, cfg Config) (*Member, error) {
	if err := cfg.complete(); err != nil {
		return nil, err
	}
	if cfg.Size == 1 {
		members, err := Local(ctx, cfg)
		if err != nil {
			return nil, err
		}
		return members[0], nil
	}
	meeting, err := meet(ctx, cfg)
	if err != nil {
		return nil, err
	}
	defer meeting.close()
	j := &joining{cfg: cfg, meeting: meeting}
	if err := j.introduce(ctx); err != nil {
		return nil, err
	}
	if err = j.listen(ctx); err == nil {
		err = j.connect(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, j.member.Close())
	}
	return j.member, nil
}

// joining is the state of a Join in progress.
type joining struct {
	cfg     Config
	meeting meeting
	ranks   []introduction
	member  *Member
}

// step sends mine and returns every rank's message.
func step[T any](ctx context.Context, m meeting, mine T) ([]T, error) {
	encoded, err := json.Marshal(mine)
	if err != nil {
		return nil, err
	}
	messages, err := m.gather(ctx, encoded)
	if err != nil {
		return nil, err
	}
	all := make([]T, len(messages))
	for rank, message := range messages {
		if err := json.Unmarshal(message, &all[rank]); err != nil {
			return nil, fmt.Errorf("rank %d sent a malformed message; check that all ranks run the same version: %w", rank, err)
		}
	}
	return all, nil
}

// column returns one field of every message.
func column[T, F any](messages []T, field func(T) F) []F {
	out := make([]F, len(messages))
	for rank, message := range messages {
		out[rank] = field(message)
	}
	return out
}

// introduce learns who the ranks are, checks that they belong together, and makes
// the member.
func (j *joining) introduce(ctx context.Context) (err error) {
	cfg := j.cfg
	mine := introduction{
		Rank: cfg.Rank, Host: hostName(), Domain: cfg.Domain, Boot: bootID(), Network: networkID(),
		Process: processID(), Contact: j.meeting.contact(),
		Settings: map[string]string{
			"the control protocol": protocolVersion,
			"the group's size":     strconv.Itoa(cfg.Size),
			"ranks per node":       strconv.Itoa(cfg.RanksPerNode),
			"node sizes":           fmt.Sprint(cfg.NodeSizes),
		},
	}
	maps.Copy(mine.Settings, cfg.Settings)
	var own error
	if cfg.Rank == 0 {
		mine.Nonce = rand.Text()
		if cfg.AllGather != nil {
			mine.Contact, own = netif.Choose(cfg.Getenv, "")
			mine.Failure = errorText(own)
		}
	}
	if j.ranks, err = step(ctx, j.meeting, mine); err != nil {
		return err
	}
	hosts := column(j.ranks, func(r introduction) string { return r.Host })
	if err := checkIntroductions(j.ranks, hosts); err != nil {
		return err
	}
	if err := firstFailure(hosts, column(j.ranks, func(r introduction) string { return r.Failure }), cfg.Rank, own); err != nil {
		return err
	}

	processes := column(j.ranks, func(r introduction) string { return r.Process })
	j.member = newMember(cfg.Rank, cfg.Timeout, hosts, processes, newBoard(cfg.Size, 1))
	var job auth.Secret
	if cfg.AllGather == nil {
		job = auth.ParseSecret(cfg.Secret)
	}
	j.member.secret = job.Derive(j.ranks[0].Nonce)
	return nil
}

func checkIntroductions(ranks []introduction, hosts hostNames) error {
	show := func(settings map[string]string, key string) string {
		if value, ok := settings[key]; ok {
			return strconv.Quote(value)
		}
		return "unset"
	}
	first := ranks[0].Settings
	for rank, r := range ranks {
		if r.Rank != rank {
			return fmt.Errorf("%s was started as rank %d: ranks must be numbered as in the caller's all-gather", hosts.one(rank), r.Rank)
		}
		if maps.Equal(first, r.Settings) {
			continue
		}
		keys := slices.AppendSeq(slices.Collect(maps.Keys(first)), maps.Keys(r.Settings))
		slices.Sort(keys)
		var differences []error
		for _, key := range slices.Compact(keys) {
			if a, b := show(first, key), show(r.Settings, key); a != b {
				differences = append(differences, fmt.Errorf("%s is %s for %s but %s for %s: it must be the same on all ranks",
					key, a, hosts.one(0), b, hosts.one(rank)))
			}
		}
		return errors.Join(differences...)
	}
	return nil
}

// listen opens this rank's sockets and learns those of the others.
func (j *joining) listen(ctx context.Context) error {
	m := j.member
	mine, own := j.open()
	mine.Failure = errorText(own)
	all, err := step(ctx, j.meeting, mine)
	if err != nil {
		return errors.Join(own, err)
	}
	if err := firstFailure(m.hosts, column(all, func(e endpoint) string { return e.Failure }), m.rank, own); err != nil || own != nil {
		return cmp.Or(err, own)
	}
	m.mesh.peers = column(all, func(e endpoint) netip.AddrPort { return e.Control })
	m.counter.peers = column(all, func(e endpoint) string { return e.Counter })
	return nil
}

func (j *joining) open() (_ endpoint, err error) {
	m := j.member
	together := j.oneNetwork()
	toward := loopback
	if !together {
		toward = j.contact()
	}
	if m.address, err = netif.Choose(j.cfg.Getenv, toward.String()); err != nil {
		return endpoint{}, err
	}
	control := m.address
	if together {
		control = loopback
	}
	if m.mesh, err = openMesh(control, m.rank, m.Size(), m.secret, m.board, j.cfg.beatTime); err != nil {
		return endpoint{}, err
	}
	if m.counter, err = openCounter(m.secret, m.offered); err != nil {
		return endpoint{}, err
	}
	return endpoint{Control: m.mesh.address(), Counter: m.counter.name}, nil
}

// oneNetwork reports whether all ranks are known to share a loopback interface.
func (j *joining) oneNetwork() bool {
	first := j.ranks[0]
	return first.Boot != "" && first.Network != "" && !slices.ContainsFunc(j.ranks, func(r introduction) bool {
		return r.Boot != first.Boot || r.Network != first.Network
	})
}

// contact returns an address of rank 0 toward which to choose an interface. A rank
// on rank 0's host may know only a loopback one, and then takes another rank's.
func (j *joining) contact() netip.Addr {
	for i := range j.ranks {
		if a := j.ranks[(j.cfg.Rank+i)%len(j.ranks)].Contact; a.IsValid() && !a.IsLoopback() {
			return a
		}
	}
	return loopback
}

// connect makes this rank's links and finds the nodes.
func (j *joining) connect(ctx context.Context) error {
	m := j.member
	// The other half of the time is for telling the group what failed.
	trying, cancel := context.WithTimeout(ctx, j.cfg.Timeout/2)
	defer cancel()
	var mine report
	own := m.mesh.connect(trying, m.hosts)
	if own == nil {
		mine.Lowest, own = j.lowestReachable(trying)
	}
	mine.Failure = errorText(own)
	all, err := step(ctx, j.meeting, mine)
	if err != nil {
		return errors.Join(own, err)
	}
	if err := firstFailure(m.hosts, column(all, func(r report) string { return r.Failure }), m.rank, own); err != nil {
		return err
	}
	nodes := assignNodes(j.cfg, column(all, func(r report) int { return r.Lowest }),
		column(j.ranks, func(r introduction) string { return r.Domain }))
	m.nodes.Store(&nodes)
	return nil
}

// lowestReachable returns the lowest rank with which this one can share memory.
// That takes the same kernel, namespace and user, so it is an equivalence, and the
// lowest rank stands for its whole class.
func (j *joining) lowestReachable(ctx context.Context) (int, error) {
	m := j.member
	for rank, r := range j.ranks[:m.rank] {
		if r.Boot != j.ranks[m.rank].Boot {
			continue
		}
		ok, err := m.counter.reaches(ctx, rank)
		if err != nil {
			return 0, fmt.Errorf("find out whether it shares a node with %s: %w", m.hosts.one(rank), err)
		}
		if ok {
			return rank, nil
		}
	}
	return m.rank, nil
}

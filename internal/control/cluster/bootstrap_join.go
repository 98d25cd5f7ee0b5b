package cluster

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"sync"

	"github.com/shunter-ep/shunter/internal/control/auth"
	"github.com/shunter-ep/shunter/internal/control/fdpass"
	"github.com/shunter-ep/shunter/internal/control/socket"
	"github.com/shunter-ep/shunter/internal/protocol/membership"
	"github.com/shunter-ep/shunter/internal/sys/clock"
	"github.com/shunter-ep/shunter/internal/sys/netif"
)

// protocolVersion changes with any message that follows the peer info.
const protocolVersion = "7"

// processID tells this process from all others, whatever their PID namespaces.
var processID = sync.OnceValue(rand.Text)

// Join has three phases. In each, every rank sends all others one of these messages, as
// JSON. A rank that fails says so in Failure and still takes part in the phase, so that
// all ranks report the same cause.
type (
	// A peerInfo says who and where a rank is.
	peerInfo struct {
		Rank          int
		Host          string
		Boot, Network string
		Process       string
		Settings      map[string]string
		Contact       netip.Addr // An address of rank 0, if this rank knows one.
		Nonce         string     // From the lowest rank: it makes the epoch's secret.
		SpansHosts    bool       // As in the rank's previous Member.
		Failure       string
	}
	// An endpoint says where a rank listens.
	endpoint struct {
		Control            netip.AddrPort
		FDServer, Listener string
		Failure            string
	}
	// A report says that a rank has its links, and whom it can share memory with.
	report struct {
		Lowest  int // The lowest rank whose descriptor server it reaches.
		Failure string
		// Gone is set if it has failed because another rank no longer listens.
		Gone bool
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
	if cfg.Invitation != "" {
		return accept(ctx, cfg)
	}
	if cfg.Size == 1 {
		members, err := Local(ctx, cfg)
		if err != nil {
			return nil, err
		}
		return members[0], nil
	}
	rendezvous, err := openRendezvous(ctx, cfg)
	if err != nil {
		return nil, err
	}
	defer rendezvous.close()
	return (&joining{cfg: cfg, rendezvous: rendezvous}).run(ctx)
}

// joining is the state of a rank that is joining an epoch.
type joining struct {
	cfg        Config
	rendezvous rendezvous
	view       membership.View
	key        groupKey
	// These are for later epochs. past is nil in a new process, and local is set in
	// a group from Local.
	nodes []int
	past  *Member
	local bool

	ranks    []peerInfo
	secret   auth.Secret
	member   *Member
	listener *listener
}

func (j *joining) run(ctx context.Context) (*Member, error) {
	err := j.exchangePeerInfo(ctx)
	if err == nil && j.local {
		err = j.rejoinSiblings(ctx)
	} else if err == nil {
		if err = j.listen(ctx); err == nil {
			err = j.connect(ctx)
		}
	}
	if j.member != nil {
		j.member.listener = j.listener
	}
	if err == nil {
		j.member.inheritDead(j.past)
		return j.member, nil
	}
	if j.member != nil {
		j.member.Leave()
	}
	if j.view.Epoch == 0 && j.listener != nil {
		j.listener.close()
	}
	return nil, err
}

// first returns the epoch's lowest rank.
func (j *joining) first() (rank int) {
	for !j.view.Has(rank) {
		rank++
	}
	return rank
}

// installView completes the epoch's view with the listeners' addresses, and gives it to
// this rank's listener.
func (j *joining) installView(endpoints []endpoint) {
	addresses := column(endpoints, func(e endpoint) string { return e.Listener })
	for _, rank := range j.view.Lost {
		addresses[rank] = j.view.Addresses[rank]
	}
	j.view.Addresses = addresses
	j.listener.install(j.view, j.member)
}

// exchange runs one phase. It sends mine and returns every rank's message.
func exchange[T any](ctx context.Context, m rendezvous, mine T) ([]T, error) {
	return gatherJSON(mine, func(message []byte) ([][]byte, error) { return m.gather(ctx, message) })
}

// column returns one field of every message.
func column[T, F any](messages []T, field func(T) F) []F {
	out := make([]F, len(messages))
	for rank, message := range messages {
		out[rank] = field(message)
	}
	return out
}

// exchangePeerInfo learns who the ranks are, and checks that they belong together.
func (j *joining) exchangePeerInfo(ctx context.Context) (err error) {
	cfg := j.cfg
	mine := peerInfo{
		Rank: cfg.Rank, Host: hostName(), Boot: bootID(), Network: networkID(),
		Process: processID(), Contact: j.rendezvous.contact(), SpansHosts: j.past != nil && j.past.spansHosts,
		Settings: map[string]string{
			"the control protocol": protocolVersion,
			"the group's size":     strconv.Itoa(cfg.Size),
			"ranks per node":       strconv.Itoa(cfg.RanksPerNode),
			"node sizes":           fmt.Sprint(cfg.NodeSizes),
		},
	}
	maps.Copy(mine.Settings, cfg.Settings)
	var own error
	if cfg.Rank == j.first() {
		mine.Nonce = rand.Text()
		if cfg.AllGather != nil && j.view.Epoch == 0 {
			mine.Contact, own = netif.Choose(cfg.Getenv, "")
			mine.Failure = errorText(own)
		}
	}
	if j.ranks, err = exchange(ctx, j.rendezvous, mine); err != nil {
		return err
	}
	hosts := column(j.ranks, func(r peerInfo) string { return r.Host })
	for _, rank := range j.view.Lost {
		hosts[rank] = j.view.Hosts[rank]
	}
	j.view.Hosts = hosts
	if err := j.checkPeerInfo(); err != nil {
		return err
	}
	if err := firstFailure(hosts, column(j.ranks, func(r peerInfo) string { return r.Failure }), cfg.Rank, own); err != nil {
		return err
	}

	nonce := j.ranks[j.first()].Nonce
	if j.view.Epoch == 0 {
		j.key = groupKey{Nonce: nonce, Keyed: cfg.AllGather == nil}
	}
	j.secret = j.key.secret(cfg.Secret).Derive(nonce)
	return nil
}

func (j *joining) checkPeerInfo() error {
	hosts := hostNames(j.view.Hosts)
	show := func(settings map[string]string, key string) string {
		if value, ok := settings[key]; ok {
			return strconv.Quote(value)
		}
		return "unset"
	}
	first := j.ranks[j.first()].Settings
	for rank, r := range j.ranks {
		if !j.view.Has(rank) {
			continue
		}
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
					key, a, hosts.one(j.first()), b, hosts.one(rank)))
			}
		}
		return errors.Join(differences...)
	}
	return nil
}

// listen makes the member, opens its sockets and learns those of the others.
func (j *joining) listen(ctx context.Context) error {
	processes := column(j.ranks, func(r peerInfo) string { return r.Process })
	m := newMember(j.cfg, j.view, processes, newGossipState(j.cfg.Size, 1, j.view.Lost))
	j.member, m.secret = m, j.secret
	mine, own := j.open()
	mine.Failure = errorText(own)
	all, err := exchange(ctx, j.rendezvous, mine)
	if err != nil {
		return errors.Join(own, err)
	}
	if err := firstFailure(m.hosts, column(all, func(e endpoint) string { return e.Failure }), m.rank, own); err != nil || own != nil {
		return cmp.Or(err, own)
	}
	m.mesh.peers = column(all, func(e endpoint) netip.AddrPort { return e.Control })
	m.fdServers = column(all, func(e endpoint) string { return e.FDServer })
	for rank := range all {
		if j.view.Has(rank) {
			m.mesh.order = append(m.mesh.order, rank)
		}
	}
	m.mesh.position = slices.Index(m.mesh.order, m.rank)
	j.installView(all)
	return nil
}

func (j *joining) open() (_ endpoint, err error) {
	m := j.member
	control, err := j.chooseAddresses()
	if err != nil {
		return endpoint{}, err
	}
	if j.listener == nil {
		j.listener = newListener(j.cfg, j.key)
	}
	if err := j.listener.listen(control); err != nil {
		return endpoint{}, err
	}
	if m.mesh, err = openMesh(control, m.rank, m.Size(), m.secret, m.gossip, j.cfg.HeartbeatInterval); err != nil {
		return endpoint{}, err
	}
	if m.fds, err = fdpass.Listen(m.secret, m.offered); err != nil {
		return endpoint{}, err
	}
	return endpoint{Control: m.mesh.address(), FDServer: m.fds.Name(), Listener: j.listener.address}, nil
}

// chooseAddresses sets the member's address, and returns that of its control sockets.
func (j *joining) chooseAddresses() (control netip.Addr, err error) {
	m, toward := j.member, loopback
	switch {
	case j.past != nil:
		m.address = j.past.address
		return j.past.mesh.address().Addr(), nil
	case j.view.Epoch > 0:
		toward = j.rendezvous.contact()
	case !j.oneNetwork():
		toward = j.contact()
	}
	m.address, err = netif.Choose(j.cfg.Getenv, toward.String())
	if j.view.Epoch > 0 && toward.IsLoopback() || j.view.Epoch == 0 && j.oneNetwork() {
		return loopback, err
	}
	return m.address, err
}

// oneNetwork reports whether all ranks are known to share a loopback interface.
func (j *joining) oneNetwork() bool {
	first := j.ranks[0]
	return first.Boot != "" && first.Network != "" && !slices.ContainsFunc(j.ranks, func(r peerInfo) bool {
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
	limit := j.cfg.Timeout / 2
	if j.view.Epoch > 0 {
		limit = membership.PhaseTime / 2
	}
	trying, cancel := clock.WithTimeout(ctx, limit)
	defer cancel()
	var mine report
	own := m.mesh.connect(trying, m.hosts)
	m.spansHosts = slices.ContainsFunc(j.ranks, func(r peerInfo) bool { return r.SpansHosts })
	if own == nil && j.view.Epoch > 0 {
		own = j.reachNode(trying)
	} else if own == nil {
		mine.Lowest, own = j.lowestReachable(trying)
	}
	mine.Failure, mine.Gone = errorText(own), socket.Rejected(own)
	all, err := exchange(ctx, j.rendezvous, mine)
	if err != nil {
		return errors.Join(own, err)
	}
	if err := firstFailure(m.hosts, column(all, func(r report) string { return r.Failure }), m.rank, own); err != nil {
		if j.view.Epoch > 0 && slices.ContainsFunc(all, func(r report) bool { return r.Gone }) {
			return fmt.Errorf("%w: %w", membership.ErrUnfinished, err)
		}
		return err
	}
	if j.view.Epoch == 0 {
		j.nodes = assignNodes(j.cfg, column(all, func(r report) int { return r.Lowest }))
	}
	m.nodes.Store(&j.nodes)
	return nil
}

// reachNode checks that a new process can share memory with the rest of its node.
func (j *joining) reachNode(ctx context.Context) error {
	m := j.member
	for rank, node := range j.nodes {
		if j.past != nil || m.spansHosts || node != j.nodes[m.rank] || rank == m.rank || m.Lost(rank) {
			continue
		}
		if ok, err := m.fds.Reaches(ctx, m.fdServers[rank]); !ok {
			return errors.Join(fmt.Errorf("it cannot share memory with %s; start it on that host, as the same user and in the same container", m.hosts.one(rank)), err)
		}
	}
	return nil
}

// lowestReachable returns the lowest rank with which this one can share memory. Two ranks
// can if they have the same kernel, network namespace and user. So all ranks that can
// share memory with each other find the same lowest rank.
func (j *joining) lowestReachable(ctx context.Context) (int, error) {
	m := j.member
	for rank, r := range j.ranks[:m.rank] {
		if r.Boot != j.ranks[m.rank].Boot {
			continue
		}
		ok, err := m.fds.Reaches(ctx, m.fdServers[rank])
		if err != nil {
			return 0, fmt.Errorf("find out whether it shares a node with %s: %w", m.hosts.one(rank), err)
		}
		if ok {
			return rank, nil
		}
	}
	return m.rank, nil
}

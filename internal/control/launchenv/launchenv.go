// Package launchenv reads the environment variables that torchrun, mpirun and srun set:
// a process's rank, the group's size, the rendezvous address and the job's identity. It
// starts no process and opens no socket.
package launchenv

import (
	"cmp"
	"fmt"
	"hash/fnv"
	"math"
	"net"
	"strconv"
	"strings"
)

// MaxSize is the most ranks that the control plane takes.
const MaxSize = 1 << 16

// Launch is what a launcher tells one of its processes.
type Launch struct {
	Rank, Size int
	// LocalRank is the index among the processes of this host, or 0 if the launcher
	// does not say.
	LocalRank int
	// Addr is the rendezvous. It is empty only in a group of one.
	Addr string
	// Name is torchrun, mpirun or srun.
	Name string
}

const (
	// masterPortOffset is added to MASTER_PORT, which torchrun's own store occupies.
	// It is not 1, since jobs that share a host often take consecutive ports.
	masterPortOffset = 17
	// A port derived from a job's id lies in this range, below the ephemeral ports.
	firstJobPort, jobPorts = 20000, 9000
)

// A launcher lists the variables that one launcher sets.
type launcher struct {
	name, rank, size, localRank, localSize string
	job                                    []string // Together they identify the job.
}

var slurmJob = []string{"SLURM_JOB_ID", "SLURM_STEP_ID"}

// launchers has the innermost first: srun may start mpirun or torchrun, whose
// processes inherit its variables. A batch script has SLURM_PROCID without being
// a task of srun, so the size is taken from a variable that only steps have.
var launchers = []launcher{
	{"torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", slurmJob},
	{"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE",
		[]string{"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}},
	{"mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", []string{"PMI_KVSNAME", "PMI_JOBID", "SLURM_JOB_ID"}},
	{"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "", slurmJob},
}

// Job returns the variables that all ranks of a job of that size have in common, and
// that tell it from other jobs.
//
// A launcher counts only if it has started enough processes for the whole group. One
// that started fewer, as when each rank is a step of its own, says nothing of the others.
func Job(getenv func(string) string, size int) map[string]string {
	job := map[string]string{}
	read := func(counts bool, names ...string) {
		for _, name := range names {
			if value := getenv(name); counts && value != "" {
				job[name] = value
			}
		}
	}
	covers := func(name string) bool {
		n, err := integer(getenv, name, 1, math.MaxInt32)
		return err == nil && n >= size
	}
	read(true, "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
	read(covers("WORLD_SIZE"), "TORCHELASTIC_RUN_ID", "MASTER_PORT")
	for _, l := range launchers {
		// RANK and WORLD_SIZE are also set by hand, for processes that nothing started together.
		if l.name == "torchrun" {
			l.size = l.localSize
		}
		read(covers(l.size), l.job...)
	}
	return job
}

// Read reads the variables of torchrun, mpirun (Open MPI or MPICH) or
// srun. ok is false if none of them started this process.
//
// The rendezvous is SHUNTER_ADDR if that is set. Otherwise its host is loopback if
// the launcher says that all ranks are on this host, else MASTER_ADDR, else under
// srun the step's first node. Its port is MASTER_PORT + 17 (or − 17 at the top of
// the range), or else one from 20000 to 28999 that follows from the job's id.
func Read(getenv func(string) string) (launch Launch, ok bool, err error) {
	for _, l := range launchers {
		if getenv(l.rank) == "" || getenv(l.size) == "" {
			continue
		}
		// srun's PMI plug-in sets MPICH's rank and size too, but not its local rank.
		if l.rank == "PMI_RANK" && getenv(l.localRank) == "" && getenv("SLURM_STEP_NUM_TASKS") == getenv(l.size) {
			continue
		}
		if launch, err = l.read(getenv); err != nil {
			return Launch{}, true, fmt.Errorf("under %s: %w", l.name, err)
		}
		return launch, true, nil
	}
	return Launch{}, false, nil
}

func (l launcher) read(getenv func(string) string) (launch Launch, err error) {
	launch.Name = l.name
	if launch.Size, err = integer(getenv, l.size, 1, MaxSize); err != nil {
		return launch, err
	}
	if launch.Rank, err = integer(getenv, l.rank, 0, launch.Size-1); err != nil {
		return launch, err
	}
	if getenv(l.localRank) != "" {
		if launch.LocalRank, err = integer(getenv, l.localRank, 0, MaxSize-1); err != nil {
			return launch, err
		}
	}
	if launch.Addr = getenv("SHUNTER_ADDR"); launch.Addr != "" {
		_, _, err = SplitAddr(launch.Addr)
		return launch, err
	}
	if launch.Size == 1 {
		return launch, nil
	}
	host, err := l.host(getenv)
	if err != nil {
		return launch, err
	}
	port, err := l.port(getenv)
	launch.Addr = net.JoinHostPort(host, strconv.Itoa(port))
	return launch, err
}

func (l launcher) host(getenv func(string) string) (string, error) {
	srun := l.name == "srun"
	switch master := getenv("MASTER_ADDR"); {
	case srun && getenv("SLURM_STEP_NUM_NODES") == "1", !srun && getenv(l.localSize) == getenv(l.size):
		return "127.0.0.1", nil
	case master != "":
		return strings.Trim(master, "[]"), nil
	case srun:
		return firstHost(cmp.Or(getenv("SLURM_STEP_NODELIST"), getenv("SLURM_JOB_NODELIST")))
	default:
		return "", fmt.Errorf("nothing says where rank 0 runs: set SHUNTER_ADDR to its host and a free port, as host:port, on every rank")
	}
}

func (l launcher) port(getenv func(string) string) (int, error) {
	const lastPort = 65535
	if getenv("MASTER_PORT") != "" {
		port, err := integer(getenv, "MASTER_PORT", 1, lastPort)
		if port+masterPortOffset > lastPort {
			return port - masterPortOffset, err
		}
		return port + masterPortOffset, err
	}
	h := fnv.New32a()
	for _, name := range l.job {
		h.Write([]byte(getenv(name) + "\x00"))
	}
	return firstJobPort + int(h.Sum32()%jobPorts), nil
}

func integer(getenv func(string) string, name string, lowest, highest int) (int, error) {
	n, err := strconv.Atoi(strings.TrimSpace(getenv(name)))
	if err != nil || n < lowest || n > highest {
		return 0, fmt.Errorf("%s is %q, not a whole number from %d to %d", name, getenv(name), lowest, highest)
	}
	return n, nil
}

// firstHost returns the first name of a Slurm host list, such as gpu007 for
// "gpu[007-010,012],login1". A name may have several ranges.
func firstHost(list string) (string, error) {
	malformed := fmt.Errorf("the node list %q names no first host: set SHUNTER_ADDR to host:port of rank 0", list)
	var host string
	for rest := list; ; {
		i := strings.IndexAny(rest, "[],")
		if i < 0 {
			i = len(rest)
		}
		host += rest[:i]
		if i == len(rest) || rest[i] == ',' {
			break
		}
		ranges, after, ok := strings.Cut(rest[i+1:], "]")
		digits := len(ranges) - len(strings.TrimLeft(ranges, "0123456789"))
		if rest[i] == ']' || !ok || digits == 0 || strings.Trim(ranges, "0123456789,-") != "" {
			return "", malformed
		}
		host, rest = host+ranges[:digits], after
	}
	if host == "" {
		return "", malformed
	}
	return host, nil
}

// SplitAddr checks a rendezvous address and returns its parts.
func SplitAddr(addr string) (host, port string, err error) {
	host, port, err = net.SplitHostPort(addr)
	if n, bad := strconv.ParseUint(port, 10, 16); err != nil || bad != nil || n == 0 || host == "" {
		return "", "", fmt.Errorf("the rendezvous address %q is not host:port with a port from 1 to 65535: correct SHUNTER_ADDR", addr)
	}
	return host, port, nil
}

package launchenv

import (
	"maps"
	"strings"
	"testing"
)

const (
	torchrunEnv = "RANK=9 WORLD_SIZE=16 LOCAL_RANK=1 LOCAL_WORLD_SIZE=8 MASTER_ADDR=head MASTER_PORT=29500 "
	openMPIEnv  = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2 "
	srunEnv     = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=6 SLURM_LOCALID=2 SLURM_STEP_NUM_NODES=2 " +
		"SLURM_STEP_NODELIST=gpu[007-008] SLURM_JOB_NODELIST=gpu[001-008] SLURM_JOB_ID=42 SLURM_STEP_ID=0 "
)

func TestRead(t *testing.T) {
	// An address that ends in a colon stands for any port derived from the job.
	for env, want := range map[string]Launch{
		torchrunEnv:                            {9, 16, 1, "head:29517", "torchrun"},
		torchrunEnv + srunEnv:                  {9, 16, 1, "head:29517", "torchrun"},
		torchrunEnv + "MASTER_PORT=65535":      {9, 16, 1, "head:65518", "torchrun"},
		torchrunEnv + "MASTER_ADDR=fd00::1":    {9, 16, 1, "[fd00::1]:29517", "torchrun"},
		torchrunEnv + "LOCAL_WORLD_SIZE=16":    {9, 16, 1, "127.0.0.1:29517", "torchrun"},
		torchrunEnv + "SHUNTER_ADDR=a:1":       {9, 16, 1, "a:1", "torchrun"},
		"RANK=0 WORLD_SIZE=1":                  {0, 1, 0, "", "torchrun"},
		openMPIEnv + srunEnv + "MASTER_ADDR=a": {3, 4, 1, "a:", "mpirun"},
		srunEnv:                                {5, 6, 2, "gpu007:", "srun"},
		srunEnv + "PMI_RANK=5 PMI_SIZE=6":      {5, 6, 2, "gpu007:", "srun"},
		srunEnv + "SLURM_STEP_NUM_NODES=1":     {5, 6, 2, "127.0.0.1:", "srun"},

		openMPIEnv + "OMPI_COMM_WORLD_LOCAL_SIZE=4":                 {3, 4, 1, "127.0.0.1:", "mpirun"},
		"PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2": {1, 2, 1, "127.0.0.1:", "mpirun"},
	} {
		got, ok, err := Read(environment(env))
		if strings.HasSuffix(want.Addr, ":") && strings.HasPrefix(got.Addr, want.Addr+"2") {
			got.Addr = want.Addr
		}
		if got != want || !ok || err != nil {
			t.Errorf("%s: got %+v, %v, %v; want %+v", env, got, ok, err, want)
		}
	}
}

func TestNoLauncher(t *testing.T) {
	for _, env := range []string{"", "RANK=0", "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=42"} {
		if _, ok, err := Read(environment(env)); ok || err != nil {
			t.Errorf("%q: got %v, %v", env, ok, err)
		}
	}
}

func TestBadLaunch(t *testing.T) {
	for env, words := range map[string]string{
		torchrunEnv + "RANK=16":              `RANK is "16", not a whole number from 0 to 15`,
		torchrunEnv + "WORLD_SIZE=many":      `WORLD_SIZE is "many"`,
		torchrunEnv + "MASTER_PORT=0":        "MASTER_PORT",
		torchrunEnv + "SHUNTER_ADDR=head":    "SHUNTER_ADDR",
		openMPIEnv:                           "set SHUNTER_ADDR",
		srunEnv + "SLURM_STEP_NODELIST=a[1-": "a[1-",
	} {
		_, _, err := Read(environment(env))
		if err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("got error %v, want one with %q", err, words)
		}
	}
}

func TestPortFollowsTheJobAlone(t *testing.T) {
	addr := func(more string) string {
		l, _, err := Read(environment(srunEnv + more))
		if err != nil {
			t.Fatal(err)
		}
		return l.Addr
	}
	if a := addr(""); a != addr("SLURM_PROCID=0") || a == addr("SLURM_JOB_ID=43") || a == addr("SLURM_STEP_ID=1") {
		t.Errorf("%s must be the same for all ranks, and differ for the next job and step", a)
	}
}

var hostLists = map[string]string{
	"a": "a", "a,b": "a", "gpu[007-010,012],login1": "gpu007", "x1,y[1-2]": "x1", "r[1-2]n[03,05]-ib": "r1n03-ib",
	"": "", ",a": "", "a[": "", "a]": "", "a[]": "", "a[x]": "", "a[1[2]]": "",
}

func TestFirstHost(t *testing.T) {
	for list, want := range hostLists {
		if got, err := firstHost(list); got != want || (err == nil) != (want != "") {
			t.Errorf("%q: got %q, %v; want %q", list, got, err, want)
		}
	}
}

func FuzzFirstHost(f *testing.F) {
	for list := range hostLists {
		f.Add(list)
	}
	f.Fuzz(func(t *testing.T, list string) {
		if host, err := firstHost(list); err == nil && (host == "" || strings.ContainsAny(host, "[],")) {
			t.Errorf("got host %q", host)
		}
	})
}

func TestWhichVariablesTellJobsApart(t *testing.T) {
	for _, c := range []struct {
		shared, differs string
		apart           bool
	}{
		{"WORLD_SIZE=4", "TORCHELASTIC_RUN_ID", true},
		{"WORLD_SIZE=4", "MASTER_PORT", true},
		{"WORLD_SIZE=8", "MASTER_PORT", true},
		{"WORLD_SIZE=4 LOCAL_WORLD_SIZE=4", "SLURM_STEP_ID", true},
		{"OMPI_COMM_WORLD_SIZE=4", "PMIX_NAMESPACE", true},
		{"OMPI_COMM_WORLD_SIZE=4", "OMPI_MCA_ess_base_jobid", true},
		{"PMI_SIZE=4", "PMI_KVSNAME", true},
		{"PMI_SIZE=4", "PMI_JOBID", true},
		{"SLURM_STEP_NUM_TASKS=4", "SLURM_STEP_ID", true},
		{"", "SLURM_JOB_ID", true},
		{"", "PBS_JOBID", true},
		{"", "LSB_JOBID", true},
		// These ranks were started one by one, or by several launchers.
		{"WORLD_SIZE=4 SLURM_STEP_NUM_TASKS=1", "SLURM_STEP_ID", false},
		{"WORLD_SIZE=4 LOCAL_WORLD_SIZE=2", "SLURM_STEP_ID", false},
		{"WORLD_SIZE=2", "TORCHELASTIC_RUN_ID", false},
		{"OMPI_COMM_WORLD_SIZE=2", "PMIX_NAMESPACE", false},
		{"WORLD_SIZE=4", "MASTER_ADDR", false},
		{"WORLD_SIZE=4", "TORCHELASTIC_RESTART_COUNT", false},
	} {
		job := func(value string) map[string]string { return Job(environment(c.shared+" "+c.differs+"="+value), 4) }
		if apart := !maps.Equal(job("1"), job("2")); apart != c.apart {
			t.Errorf("with %q, does %s tell jobs apart? %v", c.shared, c.differs, apart)
		}
	}
}

// environment returns a getenv for assignments that are separated by spaces.
func environment(assignments string) func(string) string {
	values := map[string]string{}
	for _, a := range strings.Fields(assignments) {
		name, value, _ := strings.Cut(a, "=")
		values[name] = value
	}
	return func(name string) string { return values[name] }
}

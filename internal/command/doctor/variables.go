package doctor

import (
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/shunter-ep/shunter/internal/control/launchenv"
	"github.com/shunter-ep/shunter/internal/engine"
	"github.com/shunter-ep/shunter/internal/network/transport/nic"
	"github.com/shunter-ep/shunter/internal/sys/ncclenv"
	"github.com/shunter-ep/shunter/internal/verify/api"
)

const prefix = "SHUNTER_"

// foreignVariables matter to a job, and are neither Shunter's own nor package nic's.
var foreignVariables = []string{
	"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_MAX_CONNECTIONS", "FI_PROVIDER", "MASTER_ADDR", "MASTER_PORT",
	"NCCL_SOCKET_IFNAME", "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "GLOO_SOCKET_IFNAME",
	"NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL", "NCCL_SHM_DISABLE", "NCCL_MNNVL_ENABLE", "NCCL_MNNVL_CLIQUE_ID", "NCCL_CONF_FILE",
}

// fabricVariables describe the network, so they should be the same on all ranks.
var fabricVariables = []string{
	"NCCL_IB_TC", "NCCL_IB_SL", "NCCL_IB_PKEY", "NCCL_IB_ADDR_FAMILY", "NCCL_IB_ROCE_VERSION_NUM",
	"NVSHMEM_IB_TRAFFIC_CLASS", "NVSHMEM_IB_SL", "FI_PROVIDER",
}

// checkVariables reads the settings and the launcher's variables. It shows the
// values of known variables only: any other may be a secret.
func (e *checker) checkVariables() {
	e.readNCCLFiles()
	known := slices.Concat(api.Variables(), foreignVariables)
	recordingGetenv := func(name string) string {
		known = append(known, name)
		return e.getenv(name)
	}
	e.settings = engine.Settings{Getenv: recordingGetenv, Log: slog.New(slog.DiscardHandler)}
	if err := e.settings.Resolve(); err != nil {
		e.fail("variables", err.Error(), "Correct that variable, or unset it.")
	}
	e.settings.Getenv, e.own.RanksPerNode = e.getenv, e.settings.RanksPerNode
	_, _ = nic.ReadSettings(recordingGetenv) // The check of the NICs reports its error.
	// Shunter looks only at whether there is such a file.
	known = slices.DeleteFunc(known, func(name string) bool { return name == "NCCL_TOPO_FILE" })

	e.launcher = launchenv.Launch{Size: 1}
	if launcher, launched, err := launchenv.Read(e.getenv); err != nil {
		e.fail("launch", err.Error(), "Correct the variable that is named; docs/cluster.md has a command for each launcher.")
	} else if launched {
		e.launcher = launcher
	}

	var set, ignored []string
	for _, name := range slices.Sorted(maps.Keys(e.env)) {
		switch value := e.env[name]; {
		case !slices.Contains(known, name) && strings.HasPrefix(name, "NCCL_"):
			if value != "" {
				ignored = append(ignored, name)
			}
		case !slices.Contains(known, name):
			e.checkSpelling(name, known)
		case value == "" && name != "CUDA_VISIBLE_DEVICES":
		case strings.Contains(name, "SECRET"), strings.Contains(name, "INVITATION"):
			set = append(set, name+" is set")
		case value == "" || strings.ContainsFunc(value, func(r rune) bool { return r <= ' ' }):
			set = append(set, name+"="+strconv.Quote(value))
		default:
			set = append(set, name+"="+value)
		}
	}
	if set == nil {
		set = []string{"none is set"}
	}
	e.note("variables", strings.Join(set, "; "))
	if ignored != nil {
		e.note("variables", "Shunter does not follow these of NCCL's: "+strings.Join(ignored, ", "))
	}
	for _, name := range fabricVariables {
		e.own.Alike[name] = e.hide(e.getenv(name))
	}
}

// readNCCLFiles adds the variables of NCCL's files to the environment, so that every check sees
// what a job would.
func (e *checker) readNCCLFiles() {
	names := map[string][]string{}
	for name, setting := range ncclenv.Read(e.getenv) {
		if e.env[name] == "" {
			e.env[name], names[setting.File] = setting.Value, append(names[setting.File], name)
		}
	}
	for _, file := range slices.Sorted(maps.Keys(names)) {
		slices.Sort(names[file])
		e.note("variables", file+" sets "+strings.Join(names[file], ", "))
	}
}

// checkSpelling warns of an unknown variable that looks meant for Shunter.
func (e *checker) checkSpelling(name string, known []string) {
	upper, nearest, least := strings.ToUpper(name), "", len(name)
	for _, candidate := range known {
		if d := distance(upper, candidate); d < least && strings.HasPrefix(candidate, prefix) {
			nearest, least = candidate, d
		}
	}
	text := name + " is set, but Shunter does not read it"
	switch ours := strings.HasPrefix(upper, prefix); {
	case strings.HasPrefix(name, prefix+"TEST_"), strings.HasPrefix(name, prefix+"EMULATOR"):
	case nearest != "" && (least <= 2 || ours && strings.HasPrefix(upper, nearest)):
		e.warn("variables", text, fmt.Sprintf("Rename it if you meant %s.", nearest))
	case ours:
		e.warn("variables", text, "Unset it, or use one of "+strings.Join(api.Variables(), ", ")+".")
	}
}

// distance counts the letters to add, drop or change to turn a into b.
func distance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}

//go:build fabric && cgo && linux

package fabric

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/network/transport/transporttest"
	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// standIn is a libfabric whose first choice is Slingshot's provider. It prints the
// variable for forks at each query, the first of which would start the real providers.
const standIn = `
#include <rdma/fabric.h>
#include <stdio.h>
#include <stdlib.h>
uint32_t fi_version(void) { return FI_VERSION(1, 15); }
struct fi_info *fi_dupinfo(const struct fi_info *from) {
  struct fi_info *info = calloc(1, sizeof *info);
  info->tx_attr = calloc(1, sizeof *info->tx_attr);
  info->ep_attr = calloc(1, sizeof *info->ep_attr);
  info->domain_attr = calloc(1, sizeof *info->domain_attr);
  info->fabric_attr = calloc(1, sizeof *info->fabric_attr);
  return info;
}
int fi_getinfo(uint32_t v, const char *node, const char *service, uint64_t flags, const struct fi_info *hints, struct fi_info **list) {
  const char *safe = getenv("FI_EFA_FORK_SAFE");
  fprintf(stderr, "[%s]", safe ? safe : "unset");
  *list = fi_dupinfo(NULL);
  (*list)->fabric_attr->prov_name = "cxi";
  (*list)->domain_attr->name = "cxi0";
  return 0;
}
void fi_freeinfo(struct fi_info *info) {}
int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context) { return -1; }
const char *fi_strerror(int error) { return ""; }
`

// The library is loaded once in a process, so each case runs the test binary anew.
func TestLibfabricStartsSafeForForksAndSlingshotIsRefused(t *testing.T) {
	const childVariable = "SHUNTER_TEST_STAND_IN"
	if os.Getenv(childVariable) != "" {
		for _, provider := range []string{"", "cxi"} {
			if _, err := New(withProvider(transporttest.Jobs(1)[0], provider), nil); err == nil || !strings.Contains(err.Error(), "Slingshot") {
				t.Errorf("the provider %q gave %v", provider, err)
			}
		}
		return
	}
	_, err := exec.LookPath("cc")
	testenv.Need(t, err == nil, "a C compiler")
	dir := t.TempDir()
	compiler := exec.Command("cc", append(strings.Fields(os.Getenv("CGO_CFLAGS")), "-I/opt/amazon/efa/include", "-shared", "-fPIC", "-o", filepath.Join(dir, "libfabric.so.1"), "-x", "c", "-")...)
	compiler.Stdin = strings.NewReader(standIn)
	if output, err := compiler.CombinedOutput(); err != nil {
		t.Fatalf("%v:\n%s", err, output)
	}
	// The second query comes after the start, when the environment is the user's again.
	for env, want := range map[string]string{"": "[1][unset]", "FI_EFA_FORK_SAFE=0": "[0][0]", "FI_EFA_USE_HUGE_PAGE=1": "[unset][unset]"} {
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(strings.Fields(env), childVariable+"=1", "LD_LIBRARY_PATH="+dir)
		if output, err := child.CombinedOutput(); err != nil || !strings.HasPrefix(string(output), want) {
			t.Errorf("with %q, wanted %s but got %v:\n%s", env, want, err, output)
		}
	}
}

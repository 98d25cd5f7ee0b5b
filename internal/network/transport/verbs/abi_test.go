//go:build linux

package verbs

import (
	"fmt"
	"os"
	"os/exec"
	"reflect"
	"strings"
	"testing"

	"github.com/shunter-ep/shunter/internal/verify/testenv"
)

// TestLayoutMatchesTheHeader has the C compiler confirm every mirrored field and
// constant.
func TestLayoutMatchesTheHeader(t *testing.T) {
	_, noCompiler := exec.LookPath("cc")
	_, noHeader := os.Stat("/usr/include/infiniband/verbs.h")
	testenv.Need(t, noCompiler == nil && noHeader == nil, "a C compiler and libibverbs-dev")

	var source strings.Builder
	source.WriteString("#include <stddef.h>\n#include <infiniband/verbs.h>\n")
	assert := func(format string, args ...any) {
		fmt.Fprintf(&source, "_Static_assert(%s, %[1]q);\n", fmt.Sprintf(format, args...))
	}
	for _, s := range []struct {
		name   string
		mirror any
		size   string // How the C struct's size compares with the mirror's.
	}{
		{"ibv_context", ibvContext{}, ">="}, {"ibv_comp_channel", ibvCompChannel{}, ">="},
		{"ibv_mr", ibvMR{}, ">="}, {"ibv_qp", ibvQP{}, ">="}, {"ibv_port_attr", ibvPortAttr{}, "<="},
		{"ibv_ece", ibvECE{}, "=="}, {"ibv_qp_init_attr", ibvQPInitAttr{}, "=="},
		{"ibv_ah_attr", ibvAHAttr{}, "=="}, {"ibv_qp_attr", ibvQPAttr{}, "=="}, {"ibv_sge", ibvSGE{}, "=="},
		{"ibv_send_wr", ibvSendWR{}, "=="}, {"ibv_recv_wr", ibvRecvWR{}, "=="}, {"ibv_wc", ibvWC{}, "=="},
		{"ibv_async_event", ibvAsyncEvent{}, "=="},
	} {
		mirror := reflect.TypeOf(s.mirror)
		assert("sizeof(struct %s) %s %d", s.name, s.size, mirror.Size())
		for field := range mirror.Fields() {
			if field.Name != "_" {
				assert("offsetof(struct %s, %s) == %d", s.name, field.Tag.Get("c"), field.Offset)
				assert("sizeof(((struct %s *)0)->%s) == %d", s.name, field.Tag.Get("c"), field.Type.Size())
			}
		}
	}
	for name, value := range map[string]int{
		"ACCESS_LOCAL_WRITE": accessLocalWrite, "ACCESS_REMOTE_WRITE": accessRemoteWrite,
		"ACCESS_REMOTE_READ": accessRemoteRead, "ACCESS_RELAXED_ORDERING": accessRelaxedOrdering,
		"QPT_RC": qpTypeRC, "QPS_INIT": qpStateInit, "QPS_RTR": qpStateReadyToReceive,
		"QPS_RTS": qpStateReadyToSend, "QPS_ERR": qpStateError,
		"QP_STATE": maskState, "QP_ACCESS_FLAGS": maskAccessFlags, "QP_PKEY_INDEX": maskPKeyIndex,
		"QP_PORT": maskPort, "QP_AV": maskAddress, "QP_PATH_MTU": maskPathMTU, "QP_TIMEOUT": maskTimeout,
		"QP_RETRY_CNT": maskRetryCount, "QP_RNR_RETRY": maskRNRRetry, "QP_RQ_PSN": maskReceivePSN,
		"QP_MAX_QP_RD_ATOMIC": maskMaxReads, "QP_MIN_RNR_TIMER": maskMinRNRTimer, "QP_SQ_PSN": maskSendPSN,
		"QP_MAX_DEST_RD_ATOMIC": maskMaxInboundReads, "QP_DEST_QPN": maskDestQP,
		"WR_RDMA_WRITE_WITH_IMM": opWriteWithImmediate, "WR_RDMA_READ": opRead, "SEND_SIGNALED": sendSignaled,
		"WC_SUCCESS": statusSuccess, "WC_REM_ACCESS_ERR": statusRemoteAccess, "WC_RETRY_EXC_ERR": statusRetryExceeded,
		"EVENT_CQ_ERR": eventCQError, "EVENT_QP_FATAL": eventQPFatal, "EVENT_QP_REQ_ERR": eventQPRequest,
		"EVENT_QP_ACCESS_ERR": eventQPAccess, "EVENT_DEVICE_FATAL": eventDeviceFatal,
		"EVENT_PORT_ERR": eventPortError, "EVENT_PORT_ACTIVE": eventPortActive, "WR_RDMA_WRITE": opWrite, "WC_WR_FLUSH_ERR": statusFlushed,
		"PORT_ACTIVE": portActive, "QPF_GRH_REQUIRED": portGRHRequired, "MTU_256": mtu256, "MTU_4096": mtu4096,
	} {
		assert("IBV_%s == %d", name, value)
	}
	compiler := exec.Command("cc", "-fsyntax-only", "-x", "c", "-")
	compiler.Stdin = strings.NewReader(source.String())
	if output, err := compiler.CombinedOutput(); err != nil {
		t.Fatalf("%v:\n%s", err, output)
	}
}

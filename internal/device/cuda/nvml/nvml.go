// Package nvml asks NVIDIA's management library, libnvidia-ml.so.1, how GPUs are joined. CUDA
// itself does not tell. A container may lack the library, so every answer may be "unknown".
package nvml

import (
	"fmt"
	"structs"
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"
)

// These are from nvml.h.
const (
	success         = 0 // NVML_SUCCESS
	capsNVLink      = 2 // NVML_P2P_CAPS_INDEX_NVLINK
	statusOK        = 0 // NVML_P2P_STATUS_OK
	statusUnknown   = 6 // NVML_P2P_STATUS_UNKNOWN
	fabricCompleted = 3 // NVML_GPU_FABRIC_STATE_COMPLETED
)

// fabricInfo is nvmlGpuFabricInfo_v2_t.
type fabricInfo struct {
	_       structs.HostLayout
	version uint32
	cluster [16]byte
	status  int32
	clique  uint32
	state   uint8
	_       uint32
}

// library returns the handle of the started library, or 0.
var library = sync.OnceValue(func() uintptr {
	handle, err := purego.Dlopen("libnvidia-ml.so.1", purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil || !call(handle, "nvmlInit_v2") {
		return 0
	}
	return handle
})

// call reports whether the library has a function, and that has succeeded.
//
//go:uintptrescapes
func call(library uintptr, name string, args ...uintptr) bool {
	if library == 0 {
		return false
	}
	function, err := purego.Dlsym(library, name)
	if err != nil {
		return false
	}
	result, _, _ := purego.SyscallN(function, args...)
	return int32(result) == success
}

// find returns the handle of the GPU with that PCI bus id, or 0.
func find(busID string) (gpu uintptr) {
	text := append([]byte(busID), 0)
	if !call(library(), "nvmlDeviceGetHandleByPciBusId_v2", uintptr(unsafe.Pointer(&text[0])), uintptr(unsafe.Pointer(&gpu))) {
		return 0
	}
	return gpu
}

// NVLink reports whether NVLink joins the GPUs with those bus ids, and whether that is known.
func NVLink(a, b string) (joined, known bool) {
	var status int32
	from, to := find(a), find(b)
	known = from != 0 && to != 0 && call(library(), "nvmlDeviceGetP2PStatus", from, to, capsNVLink, uintptr(unsafe.Pointer(&status)))
	return known && status == statusOK, known && status < statusUnknown
}

// Fabric returns the NVLink cluster of the GPU with that bus id, and its clique. GPUs for which
// both are equal can reach each other's memory, whatever their hosts. The cluster is empty if
// the GPU's NVLink ends at its own host.
func Fabric(busID string) (cluster string, clique uint32) {
	info := fabricInfo{version: uint32(unsafe.Sizeof(fabricInfo{})) | 2<<24}
	gpu := find(busID)
	if gpu == 0 || !call(library(), "nvmlDeviceGetGpuFabricInfoV", gpu, uintptr(unsafe.Pointer(&info))) ||
		info.state != fabricCompleted || info.status != success || info.cluster == [16]byte{} {
		return "", 0
	}
	return fmt.Sprintf("%x", info.cluster), info.clique
}

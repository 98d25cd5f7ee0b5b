package driver

// This file holds all that the package takes from cuda.h: names, constants and
// layouts. A test checks each against the header.

import "structs"

var symbols []*symbol

func required(name string, arity int) *symbol {
	s := &symbol{name: name, arity: arity}
	symbols = append(symbols, s)
	return s
}

func optional(name string, arity int) *symbol {
	s := required(name, arity)
	s.optional = true
	return s
}

// A versioned name keeps its signature in every later driver.
var (
	cuInit             = required("cuInit", 1)
	cuDriverGetVersion = required("cuDriverGetVersion", 1)
	cuGetErrorName     = required("cuGetErrorName", 2)
	cuGetErrorString   = required("cuGetErrorString", 2)

	cuDeviceGetCount      = required("cuDeviceGetCount", 1)
	cuDeviceGet           = required("cuDeviceGet", 2)
	cuDeviceGetName       = required("cuDeviceGetName", 3)
	cuDeviceGetUUID       = required("cuDeviceGetUuid_v2", 2)
	cuDeviceGetPCIBusID   = required("cuDeviceGetPCIBusId", 3)
	cuDeviceGetAttribute  = required("cuDeviceGetAttribute", 3)
	cuDeviceCanAccessPeer = required("cuDeviceCanAccessPeer", 3)
	cuDeviceGetMemPool    = required("cuDeviceGetMemPool", 2)

	cuDevicePrimaryCtxRetain  = required("cuDevicePrimaryCtxRetain", 2)
	cuDevicePrimaryCtxRelease = required("cuDevicePrimaryCtxRelease_v2", 1)
	cuCtxGetCurrent           = required("cuCtxGetCurrent", 1)
	cuCtxSetCurrent           = required("cuCtxSetCurrent", 1)

	cuModuleLoadDataEx  = required("cuModuleLoadDataEx", 5)
	cuModuleUnload      = required("cuModuleUnload", 1)
	cuModuleGetFunction = required("cuModuleGetFunction", 3)
	cuFuncLoad          = optional("cuFuncLoad", 1)
	cuFuncGetParamInfo  = optional("cuFuncGetParamInfo", 4)
	cuFuncSetAttribute  = required("cuFuncSetAttribute", 3)
	cuLaunchKernel      = required("cuLaunchKernel", 11)
	cuLaunchKernelEx    = required("cuLaunchKernelEx", 4)

	cuStreamCreateWithPriority = required("cuStreamCreateWithPriority", 3)
	cuStreamDestroy            = required("cuStreamDestroy_v2", 1)
	cuStreamQuery              = required("cuStreamQuery", 1)
	cuStreamWaitEvent          = required("cuStreamWaitEvent", 3)
	cuStreamWaitValue32        = required("cuStreamWaitValue32_v2", 4)
	cuEventCreate              = required("cuEventCreate", 2)
	cuEventDestroy             = required("cuEventDestroy_v2", 1)
	cuEventRecord              = required("cuEventRecord", 2)
	cuEventQuery               = required("cuEventQuery", 1)
	cuEventElapsedTime         = required("cuEventElapsedTime", 3)

	cuStreamGetCaptureInfo      = required("cuStreamGetCaptureInfo_v2", 6)
	cuStreamBeginCapture        = required("cuStreamBeginCapture_v2", 2)
	cuThreadExchangeCaptureMode = required("cuThreadExchangeStreamCaptureMode", 1)
	cuStreamEndCapture          = required("cuStreamEndCapture", 2)
	cuGraphInstantiateWithFlags = required("cuGraphInstantiateWithFlags", 3)
	cuGraphLaunch               = required("cuGraphLaunch", 2)
	cuGraphDestroy              = required("cuGraphDestroy", 1)
	cuGraphExecDestroy          = required("cuGraphExecDestroy", 1)

	cuMemGetInfo              = required("cuMemGetInfo_v2", 2)
	cuMemAlloc                = required("cuMemAlloc_v2", 2)
	cuMemFree                 = required("cuMemFree_v2", 1)
	cuMemAllocAsync           = required("cuMemAllocAsync", 3)
	cuMemFreeAsync            = required("cuMemFreeAsync", 2)
	cuMemPoolGetAttribute     = required("cuMemPoolGetAttribute", 3)
	cuMemcpyAsync             = required("cuMemcpyAsync", 4)
	cuMemsetD8Async           = required("cuMemsetD8Async", 4)
	cuMemHostRegister         = required("cuMemHostRegister_v2", 3)
	cuMemHostGetDevicePointer = required("cuMemHostGetDevicePointer_v2", 3)
	cuMemHostUnregister       = required("cuMemHostUnregister", 1)
	cuPointerGetAttributes    = required("cuPointerGetAttributes", 4)

	cuMemGetAllocationGranularity  = required("cuMemGetAllocationGranularity", 3)
	cuMemCreate                    = required("cuMemCreate", 4)
	cuMemRelease                   = required("cuMemRelease", 1)
	cuMemExportToShareableHandle   = required("cuMemExportToShareableHandle", 4)
	cuMemImportFromShareableHandle = required("cuMemImportFromShareableHandle", 3)
	cuMemAddressReserve            = required("cuMemAddressReserve", 5)
	cuMemAddressFree               = required("cuMemAddressFree", 2)
	cuMemMap                       = required("cuMemMap", 5)
	cuMemUnmap                     = required("cuMemUnmap", 2)
	cuMemSetAccess                 = required("cuMemSetAccess", 4)
	cuMemGetHandleForAddressRange  = required("cuMemGetHandleForAddressRange", 5)
)

// The results that callers tell apart.
const (
	CodeOutOfMemory       Code = 2   // CUDA_ERROR_OUT_OF_MEMORY
	codeStubLibrary       Code = 34  // CUDA_ERROR_STUB_LIBRARY
	codeNoDevice          Code = 100 // CUDA_ERROR_NO_DEVICE
	codeNotReady          Code = 600 // CUDA_ERROR_NOT_READY
	CodeAlreadyRegistered Code = 712 // CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED
	CodeNotPermitted      Code = 800 // CUDA_ERROR_NOT_PERMITTED
)

// The attribute of a pool that PoolBytes reads.
const poolUsedBytes = 7 // CU_MEMPOOL_ATTR_USED_MEM_CURRENT

// The comparisons of StreamWaitValue32.
const (
	WaitAtLeast Comparison = 0 // CU_STREAM_WAIT_VALUE_GEQ
	WaitEqual   Comparison = 1 // CU_STREAM_WAIT_VALUE_EQ
)

// The modes of BeginCapture.
const (
	CaptureThreadLocal CaptureMode = 1 // CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
	CaptureRelaxed     CaptureMode = 2 // CU_STREAM_CAPTURE_MODE_RELAXED
)

const (
	attributeSMs         = 16  // CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
	attributeL2Bytes     = 38  // CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE
	attributeMajor       = 75  // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
	attributeMinor       = 76  // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
	attributeSharedOptIn = 97  // CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
	attributeVMM         = 102 // CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
	attributePOSIXFD     = 103 // CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
	attributeRDMAWithVMM = 110 // CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
	attributePools       = 115 // CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
	attributeDMABuf      = 124 // CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED
	attributeFabric      = 128 // CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED
	attributeHostNUMA    = 134 // CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID

	jitErrorLog       = 5 // CU_JIT_ERROR_LOG_BUFFER
	jitErrorLogBytes  = 6 // CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES
	functionMaxShared = 8 // CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
	launchDependent   = 6 // CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION

	streamNonBlocking  = 1 // CU_STREAM_NON_BLOCKING
	eventDisableTiming = 2 // CU_EVENT_DISABLE_TIMING
	captureNone        = 0 // CU_STREAM_CAPTURE_STATUS_NONE

	registerPortable  = 1  // CU_MEMHOSTREGISTER_PORTABLE
	registerDeviceMap = 2  // CU_MEMHOSTREGISTER_DEVICEMAP
	pointerMemoryType = 2  // CU_POINTER_ATTRIBUTE_MEMORY_TYPE
	pointerOrdinal    = 9  // CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
	pointerRangeStart = 11 // CU_POINTER_ATTRIBUTE_RANGE_START_ADDR
	pointerRangeSize  = 12 // CU_POINTER_ATTRIBUTE_RANGE_SIZE
	memoryTypeHost    = 1  // CU_MEMORYTYPE_HOST
	memoryTypeDevice  = 2  // CU_MEMORYTYPE_DEVICE

	allocationPinned       = 1  // CU_MEM_ALLOCATION_TYPE_PINNED
	handlePOSIXFD          = 1  // CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
	handleFabric           = 8  // CU_MEM_HANDLE_TYPE_FABRIC
	fabricHandleBytes      = 64 // CU_IPC_HANDLE_SIZE
	locationHostNUMA       = 3  // CU_MEM_LOCATION_TYPE_HOST_NUMA
	locationDevice         = 1  // CU_MEM_LOCATION_TYPE_DEVICE
	accessReadWrite        = 3  // CU_MEM_ACCESS_FLAGS_PROT_READWRITE
	granularityRecommended = 1  // CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
	rangeHandleDMABuf      = 1  // CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
)

// launchConfig is CUlaunchConfig. Here and below, a tag names the C member.
type launchConfig struct {
	_             structs.HostLayout
	gridX         uint32  `c:"gridDimX"`
	gridY         uint32  `c:"gridDimY"`
	gridZ         uint32  `c:"gridDimZ"`
	blockX        uint32  `c:"blockDimX"`
	blockY        uint32  `c:"blockDimY"`
	blockZ        uint32  `c:"blockDimZ"`
	sharedBytes   uint32  `c:"sharedMemBytes"`
	stream        Stream  `c:"hStream"`
	attributes    uintptr `c:"attrs"`
	numAttributes uint32  `c:"numAttrs"`
}

// launchAttribute is CUlaunchAttribute.
type launchAttribute struct {
	_       structs.HostLayout
	id      int32 `c:"id"`
	_       int32
	allowed int32 `c:"value.programmaticStreamSerializationAllowed"`
	_       [7]uint64
}

// allocationProperties is CUmemAllocationProp.
type allocationProperties struct {
	_            structs.HostLayout
	kind         int32  `c:"type"`
	handleTypes  int32  `c:"requestedHandleTypes"`
	locationType int32  `c:"location.type"`
	device       Device `c:"location.id"`
	_            uintptr
	_            uint8
	rdma         uint8 `c:"allocFlags.gpuDirectRDMACapable"`
	_            [6]uint8
}

// accessDescription is CUmemAccessDesc.
type accessDescription struct {
	_            structs.HostLayout
	locationType int32  `c:"location.type"`
	device       Device `c:"location.id"`
	flags        int32  `c:"flags"`
}

// The few calls of NVML that Shunter makes. A GPU's handle is its ordinal plus one.
#include <stdio.h>

#include "driver.h"

namespace emulator {

constexpr int kNvmlInvalidArgument = 2, kNvmlNotFound = 6, kNvmlVersionMismatch = 25;

API nvmlInit_v2() { return kSuccess; }

API nvmlDeviceGetHandleByPciBusId_v2(const char* id, uintptr_t* gpu) {
  unsigned ordinal;
  if (sscanf(id, "%*x:%x:00.0", &ordinal) != 1 || check_device(ordinal)) return kNvmlNotFound;
  *gpu = ordinal + 1;
  return kSuccess;
}

API nvmlDeviceGetP2PStatus(uintptr_t, uintptr_t, int capability, int* status) {
  if (capability != 2) return kNvmlInvalidArgument;     // Only NVLINK is emulated.
  *status = peers_are("0") || peers_are("pcie") ? 5 : 0;  // NOT_SUPPORTED or OK
  return kSuccess;
}

struct FabricInfo {
  unsigned version;
  unsigned char cluster[16];
  int status;
  unsigned clique;
  unsigned char state;
  unsigned health;
};

// Like an HGX board, a GPU outside any clique has completed its registration, and has a cluster of zeros.
API nvmlDeviceGetGpuFabricInfoV(uintptr_t, FabricInfo* info) {
  if (info->version != (sizeof(FabricInfo) | 2 << 24)) return kNvmlVersionMismatch;
  *info = {info->version, {clique() != 0}, 0, unsigned(clique()), 3, 0};
  return kSuccess;
}

}  // namespace emulator

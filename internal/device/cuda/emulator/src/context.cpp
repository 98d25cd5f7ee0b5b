// Start-up, errors, devices and contexts.
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "driver.h"

namespace emulator {
namespace {

Device devices[kMaxDevices];
int device_count;

// The thread's last refusal, which cuGetErrorString gives in place of a general text.
thread_local int refused_code;
thread_local std::string refused_why;

}  // namespace

int refuse(Result code, const char* format, ...) {
  char why[1200];
  va_list args;
  va_start(args, format);
  vsnprintf(why, sizeof why, format, args);
  va_end(args);
  refused_code = code;
  refused_why = why;
  return code;
}

int usable() {
  if (!current || current->holds == 0) return refuse(kInvalidContext, "no live context is current on this thread");
  return current->faulted ? refuse(kLaunchFailed, "%s", current->fault) : kSuccess;
}

int check_device(int ordinal) {
  return ordinal >= 0 && ordinal < device_count ? kSuccess : refuse(kInvalidDevice, "there is no GPU %d", ordinal);
}

API cuInit(unsigned) {
  std::lock_guard lock(state);
  if (device_count) return kSuccess;
  const int count = setting("SHUNTER_EMULATOR_GPUS", 1);
  if (count == 0) return refuse(kNoDevice, "the emulator has no GPU");
  if (count < 0 || count > kMaxDevices) return refuse(kInvalidValue, "SHUNTER_EMULATOR_GPUS must be 0 to %d", kMaxDevices);
  device_count = count;
  for (int i = 0; i < count; i++) devices[i].ordinal = i;
  catch_crashes();
  return kSuccess;
}

API cuDriverGetVersion(int* version) {
  *version = setting("SHUNTER_EMULATOR_VERSION", 12040);
  return kSuccess;
}

API cuGetErrorName(int code, const char** name) {
  switch (code) {
    case kInvalidValue: *name = "CUDA_ERROR_INVALID_VALUE"; break;
    case kOutOfMemory: *name = "CUDA_ERROR_OUT_OF_MEMORY"; break;
    case kInvalidContext: *name = "CUDA_ERROR_INVALID_CONTEXT"; break;
    case kNotPermitted: *name = "CUDA_ERROR_NOT_PERMITTED"; break;
    case kLaunchFailed: *name = "CUDA_ERROR_LAUNCH_FAILED"; break;
    default: *name = "emulated error";
  }
  return kSuccess;
}

API cuGetErrorString(int code, const char** text) {
  *text = code == refused_code ? refused_why.c_str() : "refused by the emulator";
  return kSuccess;
}

API cuDeviceGetCount(int* count) {
  *count = device_count;
  return kSuccess;
}

API cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return check_device(ordinal);
}

API cuDeviceGetName(char* name, int bytes, int device) {
  snprintf(name, bytes, "Shunter emulator");
  return check_device(device);
}

API cuDeviceGetUuid_v2(char* uuid, int device) {
  memcpy(uuid, "shunter emulator", 15);
  uuid[14] += host_number(), uuid[15] = device;
  return check_device(device);
}

API cuDeviceGetPCIBusId(char* id, int bytes, int device) {
  snprintf(id, bytes, "FFFF:%02X:00.0", device);
  return check_device(device);
}

API cuDeviceGetAttribute(int* value, int attribute, int device) {
  switch (attribute) {
    case 16: *value = 6; break;             // MULTIPROCESSOR_COUNT
    case 38: *value = 1 << 20; break;       // L2_CACHE_SIZE
    case 75: *value = 9; break;             // COMPUTE_CAPABILITY_MAJOR
    case 76: *value = 0; break;             // COMPUTE_CAPABILITY_MINOR
    case 97: *value = kSharedBytes; break;  // MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    case 102: case 103: case 115: *value = 1; break;  // VMM, POSIX descriptors, pools
    case 128: *value = 1; break;                      // Fabric handles, which an H100 reports with or without IMEX
    case 134: *value = -1; break;                     // HOST_NUMA_ID
    case 110: case 124: *value = 0; break;            // GPUDirect RDMA, dma-buf
    default: return refuse(kInvalidValue, "attribute %d is not emulated", attribute);
  }
  return check_device(device);
}

API cuDeviceCanAccessPeer(int* can, int device, int peer) {
  TRY(check_device(device));
  *can = device != peer && !peers_are("0");
  return check_device(peer);
}

API cuDevicePrimaryCtxRetain(Device** context, int device) {
  std::lock_guard lock(state);
  TRY(check_device(device));
  *context = &devices[device];
  if (devices[device].holds++ == 0) devices[device].faulted = false;
  return kSuccess;
}

API cuDevicePrimaryCtxRelease_v2(int device) {
  std::lock_guard lock(state);
  TRY(check_device(device));
  if (devices[device].holds == 0) return refuse(kInvalidContext, "the context is not retained");
  devices[device].holds--;
  return kSuccess;
}

API cuCtxGetCurrent(Device** context) {
  *context = current;
  return kSuccess;
}

API cuCtxSetCurrent(Device* context) {
  current = context;
  return kSuccess;
}

API cuCtxGetDevice(int* device) {
  ENTER;
  *device = current->ordinal;
  return kSuccess;
}

}  // namespace emulator

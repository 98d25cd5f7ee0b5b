// Device memory, which is host memory that the driver keeps a map of.
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <optional>
#include <set>

#include "driver.h"

namespace emulator {
namespace {

constexpr size_t kGranularity = 2 << 20, kAlignment = 256, kGuardBytes = 64 << 10;

// Only the start of a large allocation is poisoned, so that the rest costs no memory until used.
constexpr size_t kPoisonedBytes = 16 << 20;

// These stand in for the ordinal of an owner that is no GPU of this host.
constexpr int kHostMemory = -1, kRemoteMemory = -2;

enum class Kind { kAllocated, kMapped, kPinned };

struct Region {
  uintptr_t begin, end;
  Kind kind;
  Device* device;
  int owner;        // This is the GPU that holds the memory.
  uint32_t access;  // This has a bit per GPU.
  bool pooled = false;
};

// A Physical is memory from cuMemCreate: a memfd whose name gives its owner.
struct Physical {
  int fd, owner;
  size_t bytes;
  Device* charged;  // This is null for an import.
  bool fabric;
};

// A FabricHandle tells an importer where to find the exporter's memfd. No descriptor passes between the two.
struct FabricHandle {
  int pid, fd, host, clique, owner;
  uint64_t inode;
};
static_assert(sizeof(FabricHandle) <= 64);

// These are CUmemAllocationHandleType and CUmemLocationType.
constexpr int kDescriptor = 1, kFabric = 8, kOnDevice = 1, kOnHostNUMA = 3;

// Kernels read the regions too, so they have their own lock, taken after state.
std::mutex regions_mutex;
auto& regions = forever<std::map<uintptr_t, Region>>();
auto& reservations = forever<std::map<uintptr_t, size_t>>();
auto& physicals = forever<std::map<uint64_t, Physical>>();
uint64_t handles_made;

char* pointer(uintptr_t address) { return reinterpret_cast<char*>(address); }
size_t round_up(size_t n, size_t to) { return (n + to - 1) / to * to; }

char* reserve(void* at, size_t bytes) {
  void* got = mmap(at, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0), -1, 0);
  return got == MAP_FAILED ? nullptr : static_cast<char*>(got);
}

// overlapping returns the last region that overlaps a range.
std::optional<Region> overlapping(uintptr_t begin, size_t bytes = 1) {
  std::lock_guard lock(regions_mutex);
  auto found = regions.lower_bound(begin + bytes);
  if (found == regions.begin() || (--found)->second.end <= begin) return {};
  return found->second;
}

void put(const Region& region) {
  std::lock_guard lock(regions_mutex);
  regions[region.begin] = region;
}

void forget(const Region& region) {
  std::lock_guard lock(regions_mutex);
  regions.erase(region.begin);
}

int find_region(uintptr_t begin, Kind kind, Region* region) {
  const auto found = overlapping(begin);
  if (!found || found->begin != begin || found->kind != kind) {
    return refuse(kind == Kind::kPinned ? kNotRegistered : kInvalidValue, "no such memory starts at %#lx", begin);
  }
  *region = *found;
  return kSuccess;
}

int find_mappings(uintptr_t begin, size_t bytes, std::vector<Region>* mappings) {
  for (uintptr_t at = begin; at != begin + bytes; at = mappings->back().end) {
    TRY(find_region(at, Kind::kMapped, &mappings->emplace_back()));
    if (mappings->back().end > begin + bytes) return refuse(kInvalidValue, "the range ends inside a mapping");
  }
  return kSuccess;
}

Range reservation_around(uintptr_t address) {
  auto found = reservations.upper_bound(address);
  if (found == reservations.begin()) return {};
  --found;
  return {found->first, found->first + found->second};
}

int check_range(uintptr_t begin, size_t bytes) {
  if (accessible(*current, begin).end >= begin + bytes) return kSuccess;
  return refuse(kInvalidValue, "GPU %d cannot access %zu bytes at %#lx", current->ordinal, bytes, begin);
}

int charge(size_t bytes) {
  if (bytes > kDeviceBytes - current->used_bytes) return refuse(kOutOfMemory, "out of memory");
  current->used_bytes += bytes;
  return kSuccess;
}

// An allocation ends as close to a guard page as its alignment allows.
int allocate(uintptr_t* address, size_t bytes, bool pooled = false) {
  if (bytes == 0) return refuse(kInvalidValue, "an allocation cannot be empty");
  TRY(charge(bytes));
  const size_t padded = round_up(bytes, kAlignment), pages = round_up(bytes, kGuardBytes);
  char* base = reserve(nullptr, pages + 2 * kGuardBytes);
  if (!base || mprotect(base + kGuardBytes, pages, PROT_READ | PROT_WRITE)) return refuse(kOutOfMemory, "mmap: %m");
  char* begin = base + kGuardBytes + pages - padded;
  memset(begin, kPoison, std::min(bytes, kPoisonedBytes));
  memset(begin + bytes, kPoison, padded - bytes);
  *address = reinterpret_cast<uintptr_t>(begin);
  put({*address, *address + bytes, Kind::kAllocated, current, current->ordinal, 1u << current->ordinal, pooled});
  return kSuccess;
}

void deallocate(const Region& region) {
  const size_t bytes = region.end - region.begin, pages = round_up(bytes, kGuardBytes);
  const uintptr_t guard = round_up(region.end, kAlignment);
  for (uintptr_t at = region.end; at < guard && !region.device->faulted; at++) {
    if (*pointer(at) == char(kPoison)) continue;
    record_fault(*region.device, "something wrote past the end of an allocation of " + std::to_string(bytes) + " bytes");
  }
  forget(region);
  region.device->used_bytes -= bytes;
  munmap(pointer(guard - pages - kGuardBytes), pages + 2 * kGuardBytes);
}

// A graph would own such memory, with rules of its own.
int outside_graph(void* stream) {
  std::shared_ptr<Stream> s;
  TRY(find_stream(stream, &s));
  return s->capture ? spoil(*s->capture, kNotSupported, "memory nodes in graphs are not emulated") : kSuccess;
}

int find_physical(uint64_t handle, Physical* physical) {
  if (!physicals.count(handle)) return refuse(kInvalidValue, "there is no memory handle %lu", handle);
  *physical = physicals[handle];
  return kSuccess;
}

uint64_t inode_of(int fd) {
  struct stat status;
  return fstat(fd, &status) ? 0 : status.st_ino;
}

int check_imex_channel() { return !clique() || imex_is("0") ? refuse(kNotPermitted, "operation not permitted") : kSuccess; }

int import_fabric(uint64_t* handle, const FabricHandle& from) {
  TRY(check_imex_channel());
  const bool remote = from.host != host_number();
  if (remote && (from.clique != clique() || imex_is("stopped"))) return refuse(kInvalidDevice, "the memory cannot be reached over NVLink");
  if (remote && from.owner == kHostMemory && imex_is("gpu")) return refuse(kNotSupported, "host memory cannot be imported from another host");
  const int fd = open(("/proc/" + std::to_string(from.pid) + "/fd/" + std::to_string(from.fd)).c_str(), O_RDWR | O_CLOEXEC);
  if (fd < 0 || inode_of(fd) != from.inode) {
    if (fd >= 0) close(fd);
    return refuse(kInvalidHandle, "the exporter has released the memory");
  }
  physicals[*handle = ++handles_made] = {fd, remote ? kRemoteMemory : from.owner, size_t(lseek(fd, 0, SEEK_END)), nullptr, true};
  return kSuccess;
}

// check_peer refuses a GPU the access to memory of another GPU of its host, if the machine does.
int check_peer(int ordinal, int owner) {
  if (owner < 0 || owner == ordinal) return kSuccess;
  if (peers_are("0") || peers_are("hidden")) return refuse(kInvalidDevice, "GPU %d has no peer access to GPU %d", ordinal, owner);
  std::set<int> peers{owner};
  std::lock_guard lock(regions_mutex);
  for (const auto& [_, region] : regions) {
    if (region.kind == Kind::kMapped && region.access >> ordinal & 1 && region.owner >= 0 && region.owner != ordinal) peers.insert(region.owner);
  }
  return int(peers.size()) > setting("SHUNTER_EMULATOR_MOST_PEERS", kMaxDevices) ? refuse(kTooManyPeers, "peer mapping resources exhausted") : kSuccess;
}

}  // namespace

Range accessible(const Device& device, uintptr_t address) {
  Range range{address, address};
  while (const auto region = overlapping(range.end)) {
    if (!(region->access >> device.ordinal & 1)) break;
    range = {std::min(range.begin, region->begin), region->end};
  }
  return range;
}

API cuMemGetInfo_v2(size_t* free, size_t* total) {
  ENTER;
  *total = kDeviceBytes;
  *free = kDeviceBytes - current->used_bytes;
  return kSuccess;
}

API cuMemAlloc_v2(uintptr_t* address, size_t bytes) {
  ENTER;
  TRY(outside_capture());
  return allocate(address, bytes);
}

API cuMemFree_v2(uintptr_t address) {
  ENTER;
  TRY(outside_capture());
  if (!address) return kSuccess;
  Region region;
  TRY(find_region(address, Kind::kAllocated, &region));
  drain(lock);
  deallocate(region);
  lock.lock();
  return usable();
}

API cuMemAllocAsync(uintptr_t* address, size_t bytes, void* stream) {
  ENTER;
  TRY(outside_graph(stream));
  return allocate(address, bytes, true);
}

API cuMemFreeAsync(uintptr_t address, void* stream) {
  ENTER;
  TRY(outside_graph(stream));
  Region region;
  TRY(find_region(address, Kind::kAllocated, &region));
  return submit(stream, [region] { deallocate(region); });
}

API cuDeviceGetMemPool(void** pool, int device) {
  *pool = &regions;
  return check_device(device);
}

// The pool is that of the current GPU.
API cuMemPoolGetAttribute(void* pool, int attribute, uint64_t* value) {
  ENTER;
  if (pool != &regions || attribute != 7) return refuse(kInvalidValue, "only USED_MEM_CURRENT of the default pool is emulated");
  std::lock_guard guard(regions_mutex);
  *value = 0;
  for (const auto& [begin, region] : regions) {
    if (region.pooled && region.device == current) *value += region.end - begin;
  }
  return kSuccess;
}

API cuMemPoolTrimTo(void* pool, size_t) {
  ENTER;
  return pool == &regions ? kSuccess : refuse(kInvalidValue, "there is no pool %p", pool);
}

API cuMemcpyAsync(uintptr_t dst, uintptr_t src, size_t bytes, void* stream) {
  ENTER;
  std::shared_ptr<Stream> s;
  TRY(find_stream(stream, &s));
  if (bytes == 0) return kSuccess;
  if (!dst || !src) return refuse(kInvalidValue, "an address is null");
  const bool pageable_dst = !overlapping(dst), pageable_src = !overlapping(src);
  if (!pageable_dst) TRY(check_range(dst, bytes));
  if (!pageable_src) TRY(check_range(src, bytes));
  if (s->capture && (pageable_dst || pageable_src)) return spoil(*s->capture, kCaptureUnsupported, "a captured copy needs pinned memory");
  // Pageable memory is the caller's again as soon as the call returns.
  std::string staged(pointer(src), pageable_src ? bytes : 0);
  TRY(submit(stream, [=, staged = std::move(staged), device = current] {
    if (!device->faulted) memmove(pointer(dst), pageable_src ? staged.data() : pointer(src), bytes);
  }));
  if (!pageable_dst) return kSuccess;
  lock.unlock();
  end_of(s).wait();
  lock.lock();
  return usable();
}

API cuMemsetD8Async(uintptr_t dst, unsigned char value, size_t bytes, void* stream) {
  ENTER;
  TRY(check_range(dst, bytes));
  return submit(stream, [=] { memset(pointer(dst), value, bytes); });
}

API cuMemHostRegister_v2(uintptr_t host, size_t bytes, unsigned) {
  ENTER;
  TRY(outside_capture());
  if (!host || !bytes) return refuse(kInvalidValue, "the range is empty");
  if (overlapping(host, bytes)) return refuse(kAlreadyRegistered, "part of the range is already registered");
  put({host, host + bytes, Kind::kPinned, current, current->ordinal, ~0u});
  return kSuccess;
}

API cuMemHostGetDevicePointer_v2(uintptr_t* address, uintptr_t host, unsigned) {
  ENTER;
  *address = host;
  return check_range(host, 1);
}

API cuMemHostUnregister(uintptr_t host) {
  ENTER;
  TRY(outside_capture());
  Region region;
  TRY(find_region(host, Kind::kPinned, &region));
  drain(lock);
  forget(region);
  return kSuccess;
}

API cuPointerGetAttributes(unsigned count, const int* keys, void** values, uintptr_t address) {
  ENTER;
  const auto region = overlapping(address);
  Range range;
  if (region) range = region->kind == Kind::kMapped ? reservation_around(address) : Range{region->begin, region->end};
  for (unsigned i = 0; i < count; i++) {
    switch (keys[i]) {
      case 2: *static_cast<int*>(values[i]) = !region ? 0 : region->kind == Kind::kPinned ? 1 : 2; break;  // MEMORY_TYPE
      case 9: *static_cast<int*>(values[i]) = region ? region->owner : -2; break;  // DEVICE_ORDINAL
      case 11: *static_cast<uintptr_t*>(values[i]) = range.begin; break;           // RANGE_START_ADDR
      case 12: *static_cast<size_t*>(values[i]) = range.end - range.begin; break;  // RANGE_SIZE
      default: return refuse(kInvalidValue, "attribute %d is not emulated", keys[i]);
    }
  }
  return kSuccess;
}

API cuMemGetAllocationGranularity(size_t* bytes, const void*, int) {
  ENTER;
  *bytes = kGranularity;
  return kSuccess;
}

struct AllocationProperties {
  int type, handle_types, location_type, device;
  void* win32;
  unsigned char compression, rdma;
};

API cuMemCreate(uint64_t* handle, size_t bytes, const AllocationProperties* p, uint64_t) {
  ENTER;
  TRY(outside_capture());
  const bool fabric = p->handle_types == kFabric, on_host = fabric && p->location_type == kOnHostNUMA;
  if (p->type != 1 || (p->handle_types != kDescriptor && !fabric) || p->rdma ||
      (on_host ? p->device != 0 : p->location_type != kOnDevice || p->device != current->ordinal)) {
    return refuse(kNotSupported, "only exportable memory on the current GPU or on NUMA node 0 is emulated, without RDMA");
  }
  if (fabric) TRY(check_imex_channel());
  if (!bytes || bytes % kGranularity) return refuse(kInvalidValue, "%zu bytes are not a multiple of the granularity", bytes);
  TRY(charge(bytes));
  const int fd = memfd_create(("emulated-gpu-" + std::to_string(p->device)).c_str(), MFD_CLOEXEC);
  const std::string poison(std::min(bytes, kPoisonedBytes), kPoison);
  if (fd < 0 || ftruncate(fd, bytes) || write(fd, poison.data(), poison.size()) < 0) return refuse(kOutOfMemory, "memfd: %m");
  physicals[*handle = ++handles_made] = {fd, on_host ? kHostMemory : p->device, bytes, current, fabric};
  return kSuccess;
}

API cuMemRelease(uint64_t handle) {
  ENTER;
  Physical physical;
  TRY(find_physical(handle, &physical));
  if (physical.charged) physical.charged->used_bytes -= physical.bytes;
  close(physical.fd);
  physicals.erase(handle);
  return kSuccess;
}

API cuMemExportToShareableHandle(void* exported, uint64_t handle, int type, uint64_t) {
  ENTER;
  Physical physical;
  TRY(find_physical(handle, &physical));
  if (!physical.charged) return refuse(kInvalidValue, "imported memory cannot be exported");
  if (type != (physical.fabric ? kFabric : kDescriptor)) return refuse(kInvalidValue, "the memory was not made for handles of type %d", type);
  if (physical.fabric) {
    const FabricHandle made{getpid(), physical.fd, host_number(), clique(), physical.owner, inode_of(physical.fd)};
    memcpy(exported, &made, sizeof made);
    return kSuccess;
  }
  int* fd = static_cast<int*>(exported);
  *fd = fcntl(physical.fd, F_DUPFD_CLOEXEC, 0);
  return *fd < 0 ? refuse(kOutOfMemory, "dup: %m") : kSuccess;
}

API cuMemImportFromShareableHandle(uint64_t* handle, intptr_t fd, int type) {
  ENTER;
  if (type == kFabric) {
    FabricHandle from;
    memcpy(&from, pointer(fd), sizeof from);
    return import_fabric(handle, from);
  }
  char name[256] = "";
  int owner;
  if (readlink(("/proc/self/fd/" + std::to_string(fd)).c_str(), name, sizeof name - 1) < 0 ||
      sscanf(name, "/memfd:emulated-gpu-%d", &owner) != 1) {
    return refuse(kInvalidValue, "descriptor %ld is not GPU memory", fd);
  }
  physicals[*handle = ++handles_made] = {fcntl(fd, F_DUPFD_CLOEXEC, 0), owner, size_t(lseek(fd, 0, SEEK_END)), nullptr, false};
  return kSuccess;
}

API cuMemAddressReserve(uintptr_t* address, size_t bytes, size_t, uintptr_t, uint64_t) {
  ENTER;
  if (!bytes || bytes % kGranularity) return refuse(kInvalidValue, "%zu bytes are not a multiple of the granularity", bytes);
  // What is kept is aligned and has a guard after it.
  const size_t ample = bytes + kGranularity + kGuardBytes;
  char* base = reserve(nullptr, ample);
  if (!base) return refuse(kOutOfMemory, "mmap: %m");
  *address = round_up(reinterpret_cast<uintptr_t>(base), kGranularity);
  char* end = pointer(*address + bytes + kGuardBytes);
  munmap(base, pointer(*address) - base);
  munmap(end, base + ample - end);
  reservations[*address] = bytes;
  return kSuccess;
}

API cuMemAddressFree(uintptr_t address, size_t bytes) {
  ENTER;
  const Range range = reservation_around(address);
  if (range.begin != address || range.end != address + bytes || overlapping(address, bytes)) {
    return refuse(kInvalidValue, "the range is not a whole reservation without mappings");
  }
  reservations.erase(address);
  munmap(pointer(address), bytes + kGuardBytes);
  return kSuccess;
}

API cuMemMap(uintptr_t address, size_t bytes, size_t offset, uint64_t handle, uint64_t) {
  ENTER;
  Physical physical;
  TRY(find_physical(handle, &physical));
  if (offset || bytes != physical.bytes) return refuse(kNotSupported, "a handle must be mapped whole, with its %zu bytes", physical.bytes);
  if (address % kGranularity || reservation_around(address).end < address + bytes || overlapping(address, bytes)) {
    return refuse(kInvalidValue, "the range is not aligned, reserved and free");
  }
  // Writes to a private mapping never reach the owner.
  const bool lossy = peers_are("lossy") && !physical.charged && physical.owner != current->ordinal && physical.owner != kHostMemory;
  if (mmap(pointer(address), bytes, PROT_NONE, (lossy ? MAP_PRIVATE : MAP_SHARED) | MAP_FIXED, physical.fd, 0) == MAP_FAILED) return refuse(kOutOfMemory, "mmap: %m");
  put({address, address + bytes, Kind::kMapped, current, physical.owner, 0});
  return kSuccess;
}

struct AccessDescription {
  int location_type, device, flags;
};

API cuMemSetAccess(uintptr_t address, size_t bytes, const AccessDescription* access, size_t count) {
  ENTER;
  if (count != 1 || access->flags != 3) return refuse(kNotSupported, "only full access for one location is emulated");
  const bool for_host = access->location_type == kOnHostNUMA;
  if (!for_host) TRY(check_device(access->device));
  std::vector<Region> mappings;
  TRY(find_mappings(address, bytes, &mappings));
  for (Region& mapping : mappings) {
    if (for_host && mapping.owner != kHostMemory) return refuse(kInvalidValue, "the CPU can access only the memory of its own host");
    if (for_host) continue;
    TRY(check_peer(access->device, mapping.owner));
    mapping.access |= 1u << access->device;
    put(mapping);
  }
  mprotect(pointer(address), bytes, PROT_READ | PROT_WRITE);
  return kSuccess;
}

API cuMemUnmap(uintptr_t address, size_t bytes) {
  ENTER;
  std::vector<Region> mappings;
  TRY(find_mappings(address, bytes, &mappings));
  for (const Region& mapping : mappings) forget(mapping);
  reserve(pointer(address), bytes);
  return kSuccess;
}

API cuMemGetHandleForAddressRange(int*, uintptr_t, size_t, int, uint64_t) {
  ENTER;
  return refuse(kNotSupported, "dma-buf is not emulated");
}

}  // namespace emulator

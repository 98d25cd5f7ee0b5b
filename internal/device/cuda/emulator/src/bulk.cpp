// Bulk copies and their barriers. Each copy lands as late as its contract allows.
#include <string.h>

#include "block.h"

namespace emulator {
namespace {

bool holds(Range range, const void* address, size_t bytes) {
  const auto begin = reinterpret_cast<uintptr_t>(address);
  return begin >= range.begin && begin < range.end && bytes <= range.end - begin;
}

void check_aligned(const void* address, size_t alignment, Site site) {
  if (reinterpret_cast<uintptr_t>(address) & (alignment - 1)) fault(site, "%p is not aligned to %zu bytes", address, alignment);
}

void check_shared(const void* address, size_t bytes, size_t alignment, Site site) {
  check_aligned(address, alignment, site);
  if (!holds(running->dynamic_shared, address, bytes) && !holds(running->static_shared, address, bytes)) {
    fault(site, "%zu bytes at %p are not in shared memory", bytes, address);
  }
}

void check_copy(const void* smem, const void* gmem, uint32_t bytes, Site site) {
  if (bytes == 0 || bytes % 16) fault(site, "a bulk copy of %u bytes is not a positive multiple of 16", bytes);
  check_shared(smem, bytes, 16, site);
  check_global(gmem, bytes, 16, site);
}

Barrier& find_barrier(uint64_t* bar, Site site) {
  const auto found = running->barriers.find(bar);
  if (found == running->barriers.end() || *bar != 0) fault(site, "the barrier is not initialized, or was overwritten");
  return found->second;
}

}  // namespace

void check_global(const void* address, size_t bytes, size_t alignment, Site site) {
  check_aligned(address, alignment, site);
  Block& b = *running;
  for (Range range : b.known_global) {
    if (holds(range, address, bytes)) return;
  }
  b.known_global.push_back(accessible(*b.launch->device, reinterpret_cast<uintptr_t>(address)));
  if (!holds(b.known_global.back(), address, bytes)) fault(site, "%zu bytes at %p are not in this GPU's global memory", bytes, address);
}

void init_barrier(uint64_t* bar, uint32_t count, Site site) {
  check_shared(bar, 8, 8, site);
  Barrier& barrier = running->barriers[bar];
  if (count == 0 || count >= 1 << 20) fault(site, "a barrier cannot count to %u", count);
  if (!barrier.loads.empty() || !barrier.waiters.empty()) fault(site, "the barrier is in use");
  barrier = {count};
  *bar = 0;
}

void start_load(void* smem, const void* gmem, uint32_t bytes, uint64_t* bar, Site site) {
  check_copy(smem, gmem, bytes, site);
  Barrier& barrier = find_barrier(bar, site);
  if (barrier.loads.size() == barrier.count) fault(site, "the phase already has its %u loads, and nobody has waited for it", barrier.count);
  // Whoever still uses the old content, or uses the new too soon, gets poison.
  memset(smem, kPoison, bytes);
  barrier.loads.push_back({smem, gmem, bytes});
  if (barrier.loads.size() < barrier.count) return;
  for (Fiber* waiter : barrier.waiters) running->ready.push_back(waiter);
  barrier.waiters.clear();
}

void wait_barrier(uint64_t* bar, uint32_t parity, Site site) {
  if (parity > 1) fault(site, "the parity %u is neither 0 nor 1", parity);
  Barrier& barrier = find_barrier(bar, site);
  while (barrier.parity == parity) {
    if (barrier.loads.size() < barrier.count) {
      barrier.waiters.push_back(running->self);
      running->suspend("barrier_wait", site);
      continue;
    }
    for (const Load& load : barrier.loads) memcpy(load.smem, load.gmem, load.bytes);
    barrier.loads.clear();
    barrier.parity ^= 1;
  }
}

void start_store(void* gmem, const void* smem, uint32_t bytes, Site site) {
  check_copy(smem, gmem, bytes, site);
  Fiber& self = *running->self;
  self.stores.push_back({gmem, smem, {static_cast<const char*>(smem), bytes}, self.groups_committed, site});
}

void bulk_commit() { running->self->groups_committed++; }

void wait_stores(unsigned pending_groups, bool read_only) {
  Fiber& self = *running->self;
  const auto due = [&](const Store& store) { return store.group + pending_groups < self.groups_committed; };
  for (; self.stores_read < self.stores.size() && due(self.stores[self.stores_read]); self.stores_read++) {
    const Store& store = self.stores[self.stores_read];
    if (memcmp(store.smem, store.bytes.data(), store.bytes.size())) {
      fault(store.site, "shared memory changed between this bulk store and the wait for it");
    }
  }
  for (; !read_only && !self.stores.empty() && due(self.stores.front()); self.stores_read--) {
    const Store& store = self.stores.front();
    memcpy(store.gmem, store.bytes.data(), store.bytes.size());
    self.stores.pop_front();
  }
}

}  // namespace emulator

// What a kernel that was compiled for the CPU asks of the emulated driver.
#pragma once

#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)
namespace emulator {

// kPoison fills memory whose content a GPU leaves undefined.
constexpr unsigned char kPoison = 0xA5;

// A Site is a place in a kernel's source. As a default argument it is the caller's.
struct Site {
  Site(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
  const char* file;
  int line;
};

struct Index {
  unsigned x;
};

struct Place {
  Index thread, block, threads, blocks;
};

// Lanes are what a warp brought to a collective. A lane that has ended brought poison.
struct Lanes {
  uint64_t value[32];
  uint32_t live;
};

// A Kernel is exported as emulated_NAME for each kernel NAME.
struct Kernel {
  void (*run)(const void* params);
  size_t param_bytes;
};

__attribute__((const)) const Place* place();
__attribute__((const)) unsigned char* dynamic_shared();

// fault ends the launch and, as on a GPU, fails every later call on its context.
[[noreturn]] __attribute__((format(printf, 2, 3))) void fault(Site site, const char* format, ...);

void yield();
uint64_t now_ns();
void await_predecessor();

// sync_block returns how many threads voted yes.
unsigned sync_block(bool vote, Site site);

// sync_warp's result is valid until the caller's next collective.
const Lanes& sync_warp(const char* name, uint32_t mask, uint64_t value, Site site);

// check_global faults unless the running kernel's GPU can access the aligned range.
void check_global(const void* address, size_t bytes, size_t alignment, Site site);

void init_barrier(uint64_t* bar, uint32_t count, Site site);
void wait_barrier(uint64_t* bar, uint32_t parity, Site site);
void start_load(void* smem, const void* gmem, uint32_t bytes, uint64_t* bar, Site site);
void start_store(void* gmem, const void* smem, uint32_t bytes, Site site);
void bulk_commit();
void wait_stores(unsigned pending_groups, bool read_only);

}  // namespace emulator
#pragma GCC visibility pop

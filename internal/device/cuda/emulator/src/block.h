// The state of a running block. Its threads are fibers on one OS thread.
#pragma once

#include <random>

#include "driver.h"

namespace emulator {

// A Store is a bulk store that has not landed.
struct Store {
  void* gmem;
  const void* smem;
  std::string bytes;  // This is what the shared memory held at the start.
  uint64_t group;
  Site site;
};

struct Fiber {
  void* context[5];
  Place place;
  bool live;

  // These say where the fiber last blocked.
  const char* waits_in;
  Site site;

  std::deque<Store> stores;
  size_t stores_read;  // This many of the first stores are done with shared memory.
  uint64_t groups_committed;
};

struct Warp {
  uint32_t live, arrived;
  Lanes brought, result;
};

struct Load {
  void* smem;
  const void* gmem;
  uint32_t bytes;
};

// A Barrier is an mbarrier, and the loads of its present phase.
struct Barrier {
  uint32_t count, parity = 0;
  std::vector<Load> loads;
  std::vector<Fiber*> waiters;
};

struct Block {
  Block();
  ~Block();

  // run returns false after a fault, which leaves the Block unfit for use.
  bool run(const Launch& launch);

  // suspend runs other fibers until this one is made ready again.
  void suspend(const char* in, Site site);

  const Launch* launch = nullptr;
  Fiber* self = nullptr;
  std::deque<Fiber*> ready;
  Range static_shared, dynamic_shared;
  std::vector<Range> known_global;  // This caches the driver's map for one launch.
  std::map<uint64_t*, Barrier> barriers;
  bool awaited_predecessor = false, faulted = false;

  std::vector<Fiber> fibers;
  Warp warps[32];
  unsigned live = 0, pauses = 0, idle_rounds = 0;
  std::vector<Fiber*> at_sync;
  unsigned yes = 0, votes = 0;  // These count for the open __syncthreads and the last.

  char* memory;  // This holds the stacks, dynamic shared memory and a guard.
  unsigned started_fibers = 0;
  void* scheduler[5];
  std::minstd_rand random{std::random_device()()};

  void start_fiber(unsigned index);
  void run_block(unsigned index);
  void end_fiber();
  void release_warp(unsigned index);
  void release_block();
  [[noreturn]] void report_deadlock();
};

[[noreturn]] void jump(void** context);

// abandon ends the running launch from any of its fibers.
[[noreturn]] void abandon();

// The signal handler reads this, so finding it must not allocate.
inline thread_local Block* running __attribute__((tls_model("initial-exec")));

}  // namespace emulator

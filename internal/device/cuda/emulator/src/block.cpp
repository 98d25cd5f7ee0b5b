// Running a grid: fibers, their schedule and the collectives.
//
// The schedule is as unfair as a GPU's may be, so that missing synchronization
// shows: blocks and warps start in random order, and a warp runs as far ahead
// of the others as it can.
#include "block.h"

#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <numeric>

namespace emulator {
namespace {

constexpr size_t kMaxThreads = 1024, kStackBytes = 128 << 10, kSharedSpan = 256 << 10;
constexpr size_t kUsableBytes = kMaxThreads * kStackBytes + kSharedSpan, kMappedBytes = kUsableBytes + kSharedSpan;

std::mutex idle_mutex;
auto& idle_blocks = forever<std::vector<std::unique_ptr<Block>>>();

// The compiler's own setjmp saves three words and makes no system call. It must
// not share a function with its longjmp.
__attribute__((noinline)) void transfer(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

__attribute__((noinline)) void transfer(void** from, const ucontext_t* to) {
  if (!__builtin_setjmp(from)) setcontext(to);
}

// A fiber serves one thread of every block, of any kernel and on any OS thread.
void fiber_main() {
  Block* block = running;
  transfer(block->self->context, block->scheduler);
  for (;;) {
    block->launch->kernel->run(block->launch->params.data());
    block->end_fiber();
  }
}

// The kernels' thread-local storage holds their __shared__ variables and nothing else.
Range find_static_shared(const Launch& launch) {
  Range range{reinterpret_cast<uintptr_t>(launch.touch_shared())};
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* data) {
        Range& range = *static_cast<Range*>(data);
        const auto begin = reinterpret_cast<uintptr_t>(info->dlpi_tls_data);
        for (const auto* p = info->dlpi_phdr; begin && p < info->dlpi_phdr + info->dlpi_phnum; p++) {
          if (p->p_type != PT_TLS || range.begin - begin >= p->p_memsz) continue;
          range = {begin, begin + p->p_memsz};
          return 1;
        }
        return 0;
      },
      &range);
  return range.end ? range : Range{};
}

void poison(Range range) { memset(reinterpret_cast<void*>(range.begin), kPoison, range.end - range.begin); }

}  // namespace

__attribute__((noinline)) void jump(void** to) { __builtin_longjmp(to, 1); }

Block::Block() : fibers(kMaxThreads) {
  memory = static_cast<char*>(mmap(nullptr, kMappedBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  if (memory == MAP_FAILED || mprotect(memory, kUsableBytes, PROT_READ | PROT_WRITE)) throw std::bad_alloc();
  madvise(memory, kUsableBytes, MADV_NOHUGEPAGE);
}

Block::~Block() { munmap(memory, kMappedBytes); }

void Block::start_fiber(unsigned index) {
  ucontext_t context;
  getcontext(&context);
  // Staggered tops keep the stacks from sharing a few cache sets.
  context.uc_stack = {.ss_sp = memory + index * kStackBytes, .ss_size = kStackBytes - index % 61 * 320};
  context.uc_link = nullptr;
  makecontext(&context, fiber_main, 0);
  self = &fibers[index];
  transfer(scheduler, &context);
}

bool Block::run(const Launch& grid) {
  launch = &grid;
  while (started_fibers < grid.threads) start_fiber(started_fibers++);
  static_shared = find_static_shared(grid);
  dynamic_shared.begin = reinterpret_cast<uintptr_t>(memory + kUsableBytes - grid.shared_bytes) / 128 * 128;
  dynamic_shared.end = dynamic_shared.begin + grid.shared_bytes;
  known_global.clear();
  awaited_predecessor = false;
  idle_rounds = 0;
  std::vector<unsigned> order(grid.blocks);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  for (unsigned index : order) {
    run_block(index);
    if (faulted) return false;
  }
  if (grid.dependent && !awaited_predecessor) {
    record_fault(*grid.device, grid.name + " was launched as a dependent but never awaited its predecessor");
  }
  return true;
}

void Block::run_block(unsigned index) {
  poison(static_shared);
  poison(dynamic_shared);
  barriers.clear();
  live = launch->threads;
  for (Warp& warp : warps) warp.live = warp.arrived = 0;
  for (unsigned i = 0; i < live; i++) {
    fibers[i].place = {{i}, {index}, {launch->threads}, {launch->blocks}};
    fibers[i].live = true;
    warps[i / 32].live |= 1u << i % 32;
    at_sync.push_back(&fibers[i]);
  }
  release_block();
  self = ready.front();
  ready.pop_front();
  transfer(scheduler, self->context);
}

void Block::suspend(const char* in, Site site) {
  Fiber* from = self;
  from->waits_in = in;
  from->site = site;
  if (ready.empty()) {
    if (live) report_deadlock();
    return transfer(from->context, scheduler);
  }
  self = ready.front();
  ready.pop_front();
  if (self != from) transfer(from->context, self->context);
}

// As on a GPU, a thread that has ended no longer holds up a collective.
void Block::end_fiber() {
  if (self->stores_read < self->stores.size()) fault(self->stores.back().site, "the thread ended without a bulk_wait for this store");
  wait_stores(0, false);
  const unsigned index = self->place.thread.x;
  Warp& warp = warps[index / 32];
  self->live = false;
  warp.live &= ~(1u << index % 32);
  if (warp.arrived && warp.arrived == warp.live) release_warp(index / 32);
  if (--live && at_sync.size() == live) release_block();
  for (const auto& [_, barrier] : barriers) {
    if (live) break;
    if (!barrier.loads.empty()) fault({nullptr}, "the block ended without a barrier_wait for a bulk load");
  }
  suspend(nullptr, {});
}

void Block::release_warp(unsigned index) {
  Warp& warp = warps[index];
  const unsigned flip = random() % 32;
  for (unsigned i = 0; i < 32; i++) {
    const unsigned lane = i ^ flip;
    const bool present = warp.live >> lane & 1;
    warp.result.value[lane] = present ? warp.brought.value[lane] : 0x0101010101010101u * kPoison;
    if (present) ready.push_front(&fibers[32 * index + lane]);
  }
  warp.result.live = warp.live;
  warp.arrived = 0;
}

// Every live thread has arrived, so all of them become ready.
void Block::release_block() {
  votes = yes;
  yes = 0;
  at_sync.clear();
  const unsigned flip = random() % kMaxThreads;
  for (unsigned w = 0; w < 32; w++) {
    const unsigned index = w ^ flip / 32;
    for (unsigned i = 0; warps[index].live && i < 32; i++) {
      const unsigned lane = i ^ flip % 32;
      if (warps[index].live >> lane & 1) ready.push_back(&fibers[32 * index + lane]);
    }
  }
}

void run_grid(const Launch& launch) {
  if (launch.device->faulted) return;
  std::unique_lock lock(idle_mutex);
  if (idle_blocks.empty()) idle_blocks.emplace_back(new Block);
  std::unique_ptr<Block> block = std::move(idle_blocks.back());
  idle_blocks.pop_back();
  lock.unlock();
  running = block.get();
  const bool reusable = block->run(launch);
  running = nullptr;
  lock.lock();
  if (reusable) idle_blocks.push_back(std::move(block));
}

const Place* place() { return &running->self->place; }
unsigned char* dynamic_shared() { return reinterpret_cast<unsigned char*>(running->dynamic_shared.begin); }
void await_predecessor() { running->awaited_predecessor = true; }

void yield() {
  Block& b = *running;
  if (b.launch->device->faulted) abandon();
  // Once every runnable thread has paused, the block waits for something outside it.
  if (++b.pauses > b.ready.size()) {
    b.pauses = 0;
    if (++b.idle_rounds < 20) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
  b.ready.push_back(b.self);
  b.suspend("pause", {});
}

unsigned sync_block(bool vote, Site site) {
  Block& b = *running;
  if (!b.at_sync.empty() && b.at_sync[0]->site.line != site.line) {
    fault(site, "divergent __syncthreads: thread %u waits in another, at line %d", b.at_sync[0]->place.thread.x, b.at_sync[0]->site.line);
  }
  b.yes += vote;
  b.at_sync.push_back(b.self);
  if (b.at_sync.size() == b.live) b.release_block();
  b.suspend("__syncthreads", site);
  return b.votes;
}

const Lanes& sync_warp(const char* name, uint32_t mask, uint64_t value, Site site) {
  Block& b = *running;
  const unsigned index = b.self->place.thread.x / 32, lane = b.self->place.thread.x % 32;
  Warp& warp = b.warps[index];
  if (~mask & warp.live) fault(site, "%s has the mask %#x, and only full masks are emulated", name, mask);
  if (warp.arrived) {
    // A GPU lets lanes meet in different calls, but only for __syncwarp can that be meant.
    const Fiber& other = b.fibers[32 * index + __builtin_ctz(warp.arrived)];
    const bool same_kind = other.waits_in == name || !strcmp(other.waits_in, name);
    if (!same_kind || (other.site.line != site.line && strcmp(name, "__syncwarp"))) {
      fault(site, "divergent %s: thread %u waits in %s at line %d", name, other.place.thread.x, other.waits_in, other.site.line);
    }
  }
  warp.brought.value[lane] = value;
  warp.arrived |= 1u << lane;
  if (warp.arrived == warp.live) b.release_warp(index);
  b.suspend(name, site);
  return warp.result;
}

}  // namespace emulator

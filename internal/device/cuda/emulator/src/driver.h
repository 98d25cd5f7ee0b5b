// What the parts of the emulated driver share. Its types have the sizes of
// cuda.h's, so that building it needs no toolkit.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "machine.h"
#include "runtime.h"

#define API extern "C" __attribute__((visibility("default"))) int
#define TRY(call) \
  if (const int failure = (call)) return failure

// ENTER starts a call that needs a context. A call unlocks before it blocks.
#define ENTER                   \
  std::unique_lock lock(state); \
  TRY(usable())

namespace emulator {

enum Result {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kInvalidContext = 201,
  kInvalidPtx = 218,
  kInvalidHandle = 400,
  kIllegalState = 401,
  kNotFound = 500,
  kNotReady = 600,
  kTooManyPeers = 711,
  kAlreadyRegistered = 712,
  kNotRegistered = 713,
  kLaunchFailed = 719,
  kNotPermitted = 800,
  kNotSupported = 801,
  kCaptureUnsupported = 900,
  kCaptureInvalidated = 901,
  kCaptureMerge = 902,
  kCaptureUnmatched = 903,
  kCaptureUnjoined = 904,
  kCaptureIsolation = 905,
  kCapturedEvent = 907,
  kCaptureWrongThread = 908,
};

constexpr int kMaxDevices = 16;
constexpr size_t kDeviceBytes = size_t(8) << 30;
constexpr size_t kSharedBytes = 227 << 10;

// forever makes a global that is never destroyed, since streams outlive exit handlers.
template <class T>
T& forever() { return *new T; }

// state guards everything in the driver but queues, the memory map and faults.
inline std::mutex state;

// A Device is also its own primary context.
struct Device {
  int ordinal = 0, holds = 0;
  std::atomic<size_t> used_bytes = 0;
  std::atomic<bool> faulted = false;
  char fault[1024];  // This is written once, before faulted is set.
};

inline thread_local Device* current;

// context.cpp
__attribute__((format(printf, 2, 3))) int refuse(Result code, const char* format, ...);
int usable();
int check_device(int ordinal);

// memory.cpp
struct Range {
  uintptr_t begin = 0, end = 0;
};

// accessible returns the memory that a GPU can access around an address, without a gap.
Range accessible(const Device& device, uintptr_t address);

// block.cpp
struct Launch {
  Device* device;
  std::string name;
  const Kernel* kernel;
  void* (*touch_shared)();
  unsigned blocks, threads, shared_bytes;
  bool dependent;
  std::vector<char> params;
};

void run_grid(const Launch& launch);

// fault.cpp
void record_fault(Device& device, const std::string& what);
void catch_crashes();

// stream.cpp and graph.cpp
using Work = std::function<void()>;

// A Clock says how many pieces of work each stream of a capture has recorded.
using Clock = std::vector<size_t>;
struct Capture;

struct Stream {
  Device* device;
  std::shared_ptr<Capture> capture;  // This is set while the stream captures.
  size_t lane = 0;                   // This is its place in the capture.

  std::mutex mutex;  // This guards the rest.
  std::condition_variable changed;
  std::deque<Work> queue;
  uint64_t submitted = 0, completed = 0;
  bool destroyed = false;
};

// A Mark is a point in a stream.
struct Mark {
  std::shared_ptr<Stream> stream;
  uint64_t position = 0;

  bool reached() const;
  void wait() const;
};

int find_stream(void* handle, std::shared_ptr<Stream>* stream);
Mark end_of(const std::shared_ptr<Stream>& stream);
std::thread start_thread(Work work);

// submit queues work on a stream, or records it if the stream captures.
int submit(void* handle, Work work);

// drain unlocks, and waits for all the work that the current GPU has been given.
void drain(std::unique_lock<std::mutex>& lock);

// outside_capture refuses a call that the calling thread's capture forbids.
int outside_capture();
int spoil(Capture& capture, Result code, const char* why);
int capture_work(Stream& stream, Work work);
int capture_wait(const std::shared_ptr<Stream>& stream, const std::shared_ptr<Capture>& capture, const Clock& clock);
Clock capture_clock(const Stream& stream);

}  // namespace emulator

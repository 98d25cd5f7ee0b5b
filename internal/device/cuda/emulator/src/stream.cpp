// Streams and events. Each stream is an OS thread that works through a queue.
#include <signal.h>
#include <time.h>

#include "driver.h"

namespace emulator {
namespace {

struct Event {
  Device* device;
  bool timing;
  Mark mark;
  std::shared_ptr<uint64_t> time_ns;  // This may be read once the mark is reached.
  std::shared_ptr<Capture> capture;   // With clock, this replaces a mark that was captured.
  Clock clock;
};

auto& streams = forever<std::map<void*, std::shared_ptr<Stream>>>();
auto& events = forever<std::map<void*, std::unique_ptr<Event>>>();

// Destroyed streams that may still have work to do.
auto& closing = forever<std::vector<Mark>>();

void serve(Stream& s) {
  std::unique_lock lock(s.mutex);
  for (;;) {
    s.changed.wait(lock, [&] { return s.destroyed || !s.queue.empty(); });
    if (s.queue.empty()) return;
    Work work = std::move(s.queue.front());
    s.queue.pop_front();
    lock.unlock();
    work();
    work = nullptr;
    lock.lock();
    s.completed++;
    s.changed.notify_all();
  }
}

std::shared_ptr<Stream> new_stream() {
  auto stream = std::make_shared<Stream>();
  stream->device = current;
  start_thread([stream] { serve(*stream); }).detach();
  return stream;
}

int find_event(void* handle, Event** event) {
  const auto found = events.find(handle);
  if (found == events.end()) return refuse(kInvalidHandle, "there is no event %p", handle);
  *event = found->second.get();
  return kSuccess;
}

int query(const Event& event) {
  if (event.capture) return spoil(*event.capture, kCapturedEvent, "the event was last recorded in a capture");
  return event.mark.reached() ? usable() : kNotReady;
}

}  // namespace

uint64_t now_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ull + now.tv_nsec;
}

// The new thread takes only the signals that it raises itself.
std::thread start_thread(Work work) {
  sigset_t blocked, before;
  sigfillset(&blocked);
  for (int crash : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) sigdelset(&blocked, crash);
  pthread_sigmask(SIG_SETMASK, &blocked, &before);
  std::thread thread(std::move(work));
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return thread;
}

bool Mark::reached() const {
  if (!stream) return true;
  std::lock_guard lock(stream->mutex);
  return stream->completed >= position;
}

void Mark::wait() const {
  if (!stream) return;
  std::unique_lock lock(stream->mutex);
  stream->changed.wait(lock, [&] { return stream->completed >= position; });
}

Mark end_of(const std::shared_ptr<Stream>& stream) {
  std::lock_guard lock(stream->mutex);
  return {stream, stream->submitted};
}

int find_stream(void* handle, std::shared_ptr<Stream>* stream) {
  // The handles 0, 1 and 2 name default streams. The GPU's address is the key of its own.
  if (reinterpret_cast<uintptr_t>(handle) <= 2) {
    handle = current;
    if (!streams.count(handle)) streams[handle] = new_stream();
  }
  const auto found = streams.find(handle);
  if (found == streams.end() || found->second->device != current) return refuse(kInvalidHandle, "this GPU has no stream %p", handle);
  *stream = found->second;
  return kSuccess;
}

int submit(void* handle, Work work) {
  std::shared_ptr<Stream> s;
  TRY(find_stream(handle, &s));
  if (s->capture) return capture_work(*s, std::move(work));
  std::lock_guard lock(s->mutex);
  s->queue.push_back(std::move(work));
  s->submitted++;
  s->changed.notify_all();
  return kSuccess;
}

void drain(std::unique_lock<std::mutex>& lock) {
  std::vector<Mark> marks = closing;
  for (auto& [_, stream] : streams) marks.push_back(end_of(stream));
  lock.unlock();
  for (const Mark& mark : marks) {
    if (mark.stream->device == current) mark.wait();
  }
}

API cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  ENTER;
  *least = 0;
  *greatest = -5;
  return kSuccess;
}

API cuStreamCreateWithPriority(void** handle, unsigned flags, int) {
  ENTER;
  if (flags != 1) return refuse(kNotSupported, "only non-blocking streams are emulated");
  const auto stream = new_stream();
  streams[*handle = stream.get()] = stream;
  return kSuccess;
}

API cuStreamDestroy_v2(void* handle) {
  ENTER;
  std::shared_ptr<Stream> s;
  TRY(find_stream(handle, &s));
  if (!streams.erase(handle)) return refuse(kInvalidHandle, "the default stream cannot be destroyed");
  std::erase_if(closing, [](const Mark& mark) { return mark.reached(); });
  closing.push_back(end_of(s));
  std::lock_guard queue_lock(s->mutex);
  s->destroyed = true;
  s->changed.notify_all();
  return kSuccess;
}

API cuStreamQuery(void* handle) {
  ENTER;
  std::shared_ptr<Stream> s;
  TRY(find_stream(handle, &s));
  if (s->capture) return spoil(*s->capture, kCaptureUnsupported, "a stream cannot be queried while it captures");
  TRY(outside_capture());
  return end_of(s).reached() ? usable() : kNotReady;
}

API cuStreamWaitEvent(void* handle, void* event, unsigned) {
  ENTER;
  std::shared_ptr<Stream> s;
  Event* e;
  TRY(find_stream(handle, &s));
  TRY(find_event(event, &e));
  if (e->capture) return capture_wait(s, e->capture, e->clock);
  if (!e->mark.stream) return kSuccess;
  if (s->capture) return spoil(*s->capture, kCaptureIsolation, "a capture cannot wait for an event recorded outside it");
  return submit(handle, [mark = e->mark] { mark.wait(); });
}

API cuStreamWaitValue32_v2(void* handle, const uint32_t* word, uint32_t value, unsigned how) {
  ENTER;
  const auto address = reinterpret_cast<uintptr_t>(word);
  if (how > 1) return refuse(kNotSupported, "comparison %u is not emulated", how);
  if (address % 4 || accessible(*current, address).end < address + 4) return refuse(kInvalidValue, "the GPU has no word at %p", word);
  return submit(handle, [=, device = current] {
    while (!device->faulted) {
      const int32_t ahead = __atomic_load_n(word, __ATOMIC_ACQUIRE) - value;
      if (how == 0 ? ahead >= 0 : ahead == 0) return;
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  });
}

API cuEventCreate(void** handle, unsigned flags) {
  ENTER;
  Event* event = new Event{current, !(flags & 2)};
  events[*handle = event].reset(event);
  return kSuccess;
}

API cuEventDestroy_v2(void* handle) {
  ENTER;
  return events.erase(handle) ? kSuccess : refuse(kInvalidHandle, "there is no event %p", handle);
}

API cuEventRecord(void* event, void* handle) {
  ENTER;
  std::shared_ptr<Stream> s;
  Event* e;
  TRY(find_stream(handle, &s));
  TRY(find_event(event, &e));
  if (e->device != current) return refuse(kInvalidHandle, "the event belongs to another GPU");
  *e = {e->device, e->timing};
  if (s->capture) {
    e->capture = s->capture;
    e->clock = capture_clock(*s);
    return kSuccess;
  }
  if (e->timing) {
    e->time_ns = std::make_shared<uint64_t>();
    TRY(submit(handle, [time = e->time_ns] { *time = now_ns(); }));
  }
  e->mark = end_of(s);
  return kSuccess;
}

API cuEventQuery(void* event) {
  ENTER;
  Event* e;
  TRY(find_event(event, &e));
  TRY(outside_capture());
  return query(*e);
}

API cuEventElapsedTime(float* milliseconds, void* start, void* end) {
  ENTER;
  Event *a, *b;
  TRY(find_event(start, &a));
  TRY(find_event(end, &b));
  if (!a->time_ns || !b->time_ns) return refuse(kInvalidHandle, "both must be timing events, recorded outside a capture");
  TRY(query(*a));
  TRY(query(*b));
  *milliseconds = int64_t(*b->time_ns - *a->time_ns) / 1e6;
  return kSuccess;
}

}  // namespace emulator

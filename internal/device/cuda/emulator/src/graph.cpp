// Stream capture and replay. A graph keeps a lane for each stream that took
// part, and lanes replay concurrently, so a missing dependency is a real race.
#include "driver.h"

namespace emulator {

// A Node is work, or else a wait until the lanes have reached a clock.
struct Node {
  Work work;
  Clock after;
};

using Graph = std::vector<std::vector<Node>>;

struct Capture {
  uint64_t id;
  bool relaxed;
  std::thread::id thread;
  bool spoiled = false, ended = false;

  // These have an entry per lane. Lane 0 began the capture.
  Graph graph;
  std::vector<std::shared_ptr<Stream>> streams;
  std::vector<Clock> clocks;
};

namespace {

struct Executable {
  Graph graph;
  std::mutex replaying;  // Replays of one graph never overlap.
};

uint64_t captures_begun;
thread_local int thread_mode;
auto& open_captures = forever<std::vector<std::shared_ptr<Capture>>>();
auto& graphs = forever<std::map<void*, std::unique_ptr<Graph>>>();
auto& executables = forever<std::map<void*, std::shared_ptr<Executable>>>();

void join(const std::shared_ptr<Stream>& stream, const std::shared_ptr<Capture>& capture) {
  stream->capture = capture;
  stream->lane = capture->streams.size();
  capture->streams.push_back(stream);
  capture->graph.emplace_back();
  capture->clocks.emplace_back();
  for (Clock& clock : capture->clocks) clock.resize(capture->streams.size());
}

int still_valid(const Capture& capture) {
  return capture.spoiled ? refuse(kCaptureInvalidated, "an earlier error spoiled the capture") : kSuccess;
}

void replay(Executable& executable) {
  std::lock_guard alone(executable.replaying);
  std::mutex mutex;
  std::condition_variable advanced;
  Clock now(executable.graph.size());
  const auto run_lane = [&](size_t lane) {
    for (const Node& node : executable.graph[lane]) {
      if (node.work) node.work();
      std::unique_lock lock(mutex);
      now[lane] += bool(node.work);
      advanced.notify_all();
      for (size_t i = 0; i < node.after.size(); i++) advanced.wait(lock, [&] { return now[i] >= node.after[i]; });
    }
  };
  std::vector<std::thread> branches;
  for (size_t lane = 1; lane < now.size(); lane++) branches.push_back(start_thread([&, lane] { run_lane(lane); }));
  run_lane(0);
  for (std::thread& branch : branches) branch.join();
}

}  // namespace

int spoil(Capture& capture, Result code, const char* why) {
  capture.spoiled = true;
  return refuse(code, "%s", why);
}

int outside_capture() {
  for (const auto& capture : open_captures) {
    if (!capture->relaxed && thread_mode != 2 && capture->thread == std::this_thread::get_id()) {
      return spoil(*capture, kCaptureUnsupported, "the call is not allowed while this thread captures");
    }
  }
  return kSuccess;
}

Clock capture_clock(const Stream& stream) { return stream.capture->clocks[stream.lane]; }

int capture_work(Stream& stream, Work work) {
  Capture& capture = *stream.capture;
  TRY(still_valid(capture));
  capture.graph[stream.lane].push_back({std::move(work)});
  capture.clocks[stream.lane][stream.lane]++;
  return kSuccess;
}

int capture_wait(const std::shared_ptr<Stream>& stream, const std::shared_ptr<Capture>& capture, const Clock& clock) {
  if (capture->ended) return refuse(kInvalidValue, "the event was last recorded in a capture that has ended");
  if (!stream->capture) join(stream, capture);
  if (stream->capture != capture) return spoil(*stream->capture, kCaptureMerge, "the event belongs to another capture");
  TRY(still_valid(*capture));
  capture->graph[stream->lane].push_back({nullptr, clock});
  Clock& own = capture->clocks[stream->lane];
  for (size_t i = 0; i < clock.size(); i++) own[i] = std::max(own[i], clock[i]);
  return kSuccess;
}

API cuStreamBeginCapture_v2(void* handle, int mode) {
  ENTER;
  std::shared_ptr<Stream> s;
  TRY(find_stream(handle, &s));
  if (s.get() != handle) return refuse(kCaptureUnsupported, "the default stream cannot capture");
  if (s->capture) return refuse(kIllegalState, "the stream already captures");
  open_captures.emplace_back(new Capture{++captures_begun, mode == 2, std::this_thread::get_id()});
  join(s, open_captures.back());
  return kSuccess;
}

API cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, thread_mode);
  return kSuccess;
}

API cuStreamGetCaptureInfo_v2(void* handle, int* status, uint64_t* id, void*, void*, void*) {
  ENTER;
  std::shared_ptr<Stream> s;
  TRY(find_stream(handle, &s));
  *status = !s->capture ? 0 : s->capture->spoiled ? 2 : 1;
  if (id && *status == 1) *id = s->capture->id;
  return kSuccess;
}

API cuStreamEndCapture(void* handle, void** graph) {
  ENTER;
  std::shared_ptr<Stream> s;
  TRY(find_stream(handle, &s));
  const auto capture = s->capture;
  *graph = nullptr;
  if (!capture) return refuse(kIllegalState, "the stream does not capture");
  if (s->lane != 0) return spoil(*capture, kCaptureUnmatched, "the capture began on another stream");
  for (const auto& member : capture->streams) member->capture = nullptr;
  capture->streams.clear();
  capture->ended = true;
  std::erase(open_captures, capture);
  if (!capture->relaxed && capture->thread != std::this_thread::get_id()) {
    return refuse(kCaptureWrongThread, "the capture began on another thread");
  }
  TRY(still_valid(*capture));
  for (size_t lane = 1; lane < capture->clocks.size(); lane++) {
    if (capture->clocks[0][lane] < capture->clocks[lane][lane]) return refuse(kCaptureUnjoined, "a forked stream was not joined");
  }
  Graph* result = new Graph(std::move(capture->graph));
  graphs[*graph = result].reset(result);
  return kSuccess;
}

API cuGraphInstantiateWithFlags(void** handle, void* graph, uint64_t) {
  ENTER;
  if (!graphs.count(graph)) return refuse(kInvalidValue, "there is no graph %p", graph);
  Executable* executable = new Executable{*graphs[graph]};
  executables[*handle = executable].reset(executable);
  return kSuccess;
}

API cuGraphLaunch(void* handle, void* stream) {
  ENTER;
  std::shared_ptr<Stream> s;
  TRY(find_stream(stream, &s));
  if (!executables.count(handle)) return refuse(kInvalidValue, "there is no graph %p", handle);
  if (s->capture) return spoil(*s->capture, kCaptureUnsupported, "a graph launch cannot be captured");
  return submit(stream, [executable = executables[handle]] { replay(*executable); });
}

API cuGraphDestroy(void* graph) {
  ENTER;
  return graphs.erase(graph) ? kSuccess : refuse(kInvalidValue, "there is no graph %p", graph);
}

API cuGraphExecDestroy(void* handle) {
  ENTER;
  return executables.erase(handle) ? kSuccess : refuse(kInvalidValue, "there is no graph %p", handle);
}

}  // namespace emulator

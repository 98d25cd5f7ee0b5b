// Turning a kernel's mistakes into an error of its context.
#include <dlfcn.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include <set>

#include "block.h"

namespace emulator {
namespace {

struct sigaction previous_actions[NSIG];

std::string describe(Site site) {
  if (!site.file) return "";
  const char* slash = strrchr(site.file, '/');
  return std::string(" at ") + (slash ? slash + 1 : site.file) + ":" + std::to_string(site.line);
}

void* crash_address(const ucontext_t* context) {
#if defined(__x86_64__)
  return reinterpret_cast<void*>(context->uc_mcontext.gregs[REG_RIP]);
#else
  return reinterpret_cast<void*>(context->uc_mcontext.pc);
#endif
}

void on_crash(int number, siginfo_t* info, void* raw) {
  const auto* context = static_cast<ucontext_t*>(raw);
  if (!running) {
    // Go turns its own crashes into panics.
    const struct sigaction& previous = previous_actions[number];
    if (previous.sa_flags & SA_SIGINFO) return previous.sa_sigaction(number, info, raw);
    sigaction(number, &previous, nullptr);
    return;
  }
  // The handler never returns, so it must restore the mask itself.
  pthread_sigmask(SIG_SETMASK, &context->uc_sigmask, nullptr);
  Dl_info code = {"?"};
  dladdr(crash_address(context), &code);
  fault({nullptr}, "%s at %p; for the line, run: addr2line -ie %s %#lx", number == SIGFPE ? "division by zero" : "illegal address",
        info->si_addr, code.dli_fname, static_cast<char*>(crash_address(context)) - static_cast<char*>(code.dli_fbase));
}

}  // namespace

void record_fault(Device& device, const std::string& what) {
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  if (device.faulted) return;
  fprintf(stderr, "emulator: %s\n", what.c_str());
  snprintf(device.fault, sizeof device.fault, "%s", what.c_str());
  device.faulted = true;
}

void abandon() {
  running->faulted = true;
  jump(running->scheduler);
}

void fault(Site site, const char* format, ...) {
  char what[800];
  va_list args;
  va_start(args, format);
  vsnprintf(what, sizeof what, format, args);
  va_end(args);
  const Launch& launch = *running->launch;
  record_fault(*launch.device, launch.name + ", block " + std::to_string(place()->block.x) + ", thread " +
                                   std::to_string(place()->thread.x) + describe(site) + ": " + what);
  abandon();
}

void Block::report_deadlock() {
  std::set<std::string> places;
  std::string report;
  for (unsigned i = 0; i < launch->threads; i++) {
    if (!fibers[i].live) continue;
    const std::string where = fibers[i].waits_in + describe(fibers[i].site);
    if (places.insert(where).second) report += "; thread " + std::to_string(i) + " is the first in " + where;
  }
  fault({nullptr}, "deadlock%s", report.c_str());
}

void catch_crashes() {
  struct sigaction action = {};
  action.sa_sigaction = on_crash;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;
  sigfillset(&action.sa_mask);
  for (int number : {SIGSEGV, SIGBUS, SIGFPE}) sigaction(number, &action, &previous_actions[number]);
}

// The compiler's checks call these. Their records start with a file and a line, as a Site does.
#define HANDLER extern "C" __attribute__((visibility("default"))) void

HANDLER __ubsan_handle_type_mismatch_v1_abort(const Site* site, void* address) { fault(*site, "misaligned access to %p", address); }
HANDLER __ubsan_handle_out_of_bounds_abort(const Site* site, long index) { fault(*site, "index %ld is out of bounds", index); }

}  // namespace emulator

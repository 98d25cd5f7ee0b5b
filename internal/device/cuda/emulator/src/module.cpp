// Modules and launches. The PTX says which build of the kernels to run and
// gives each kernel's limits. Its instructions are never read.
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include <sstream>

#include "driver.h"

namespace emulator {
namespace {

struct Function {
  Device* device;
  int target;
  void* library;
  std::string name;
  const Kernel* kernel = nullptr;
  size_t param_bytes = 0, static_shared = 0, max_dynamic_shared = 0;
  unsigned max_threads = 1024;
  bool unloaded = false;
};

// A Module is never freed, so that a use after its unloading can be reported.
using Module = std::map<std::string, Function>;

// declared_bytes returns the size of a variable such as ".align 8 .b8 name[24]".
size_t declared_bytes(const char* line) {
  unsigned bits = 0;
  size_t count = 1;
  sscanf(line, " %*s .align %*u .%*c%u %*[^[][%zu]", &bits, &count);
  return bits / 8 * count;
}

void* open_kernels(const std::string& build) {
  Dl_info self;
  dladdr(reinterpret_cast<void*>(open_kernels), &self);
  const std::string path = self.dli_fname;
  return dlopen((path.substr(0, path.rfind('/')) + "/kernels_" + build + ".so").c_str(), RTLD_NOW);
}

int launch(Function* f, const unsigned* shape, void* stream, void** params, bool dependent) {
  ENTER;
  if (!f || f->unloaded || f->device != current) return refuse(kInvalidHandle, "the kernel is not loaded on this GPU");
  const unsigned blocks = shape[0], threads = shape[3], shared_bytes = shape[6];
  if (shape[1] != 1 || shape[2] != 1 || shape[4] != 1 || shape[5] != 1) return refuse(kNotSupported, "only .x is emulated");
  if (blocks == 0 || blocks > INT32_MAX || threads == 0 || threads > f->max_threads) {
    return refuse(kInvalidValue, "%u blocks of %u threads, where a block may have 1 to %u", blocks, threads, f->max_threads);
  }
  if (shared_bytes > f->max_dynamic_shared) {
    return refuse(kInvalidValue, "%u bytes of dynamic shared memory exceed the kernel's %zu", shared_bytes, f->max_dynamic_shared);
  }
  if (dependent && f->target < 90) return refuse(kNotSupported, "code for Ampere cannot await its predecessor");
  const char* bytes = static_cast<const char*>(params[0]);
  Launch grid{current, f->name, f->kernel, reinterpret_cast<void* (*)()>(dlsym(f->library, "emulator_touch_shared")),
              blocks, threads, shared_bytes, dependent, {bytes, bytes + f->param_bytes}};
  return submit(stream, [grid = std::move(grid)] { run_grid(grid); });
}

}  // namespace

API cuModuleLoadDataEx(Module** module, const char* ptx, unsigned options, const int* keys, void** values) {
  ENTER;
  const char* directive = strstr(ptx, ".target sm_");
  const int target = directive ? atoi(directive + strlen(".target sm_")) : 0;
  if (target != 80 && target != 90) {
    std::map<int, void*> given;
    for (unsigned i = 0; i < options; i++) given[keys[i]] = values[i];
    // These are CU_JIT_ERROR_LOG_BUFFER and its size.
    snprintf(static_cast<char*>(given[5]), reinterpret_cast<size_t>(given[6]), "error: the target must be sm_80 or sm_90");
    return refuse(kInvalidPtx, "the PTX does not compile");
  }
  std::string build = "sm" + std::to_string(target);
  for (const std::string name : {"one_node", "simple"}) {
    if (strstr(ptx, (".entry shunter_" + name + "_").c_str())) build = name;
  }
  void* library = open_kernels(build);
  if (!library) return refuse(kNotFound, "%s", dlerror());
  *module = new Module;
  Function* f = nullptr;
  std::istringstream lines(ptx);
  for (std::string line; std::getline(lines, line);) {
    char name[256];
    if (sscanf(line.c_str(), " .visible .entry %255[^( ]", name) == 1) {
      f = &((**module)[name] = {current, target, library, name});
    } else if (line == "}") {
      f = nullptr;
    } else if (f && sscanf(line.c_str(), " .%255s", name) == 1) {
      if (!strcmp(name, "param") && !f->param_bytes) f->param_bytes = declared_bytes(line.c_str());
      if (!strcmp(name, "shared")) f->static_shared += declared_bytes(line.c_str());
      sscanf(line.c_str(), " .maxntid %u", &f->max_threads);
    }
  }
  // Dynamic shared memory starts at the next multiple of its alignment.
  for (auto& [_, each] : **module) {
    each.static_shared = (each.static_shared + 127) / 128 * 128;
    each.max_dynamic_shared = (48 << 10) - each.static_shared;
  }
  return kSuccess;
}

API cuModuleUnload(Module* module) {
  ENTER;
  TRY(outside_capture());
  for (auto& [_, f] : *module) f.unloaded = true;
  drain(lock);
  return kSuccess;
}

API cuModuleGetFunction(Function** function, Module* module, const char* name) {
  ENTER;
  const auto found = module->find(name);
  if (found == module->end()) return refuse(kNotFound, "the PTX has no such kernel");
  Function& f = found->second;
  f.kernel = static_cast<const Kernel*>(dlsym(f.library, ("emulated_" + f.name).c_str()));
  if (!f.kernel || f.kernel->param_bytes != f.param_bytes) {
    return refuse(kNotFound, "the PTX does not match the kernel's source; regenerate it");
  }
  *function = &f;
  return kSuccess;
}

API cuFuncLoad(Function*) {
  ENTER;
  return kSuccess;
}

API cuFuncGetParamInfo(Function* f, size_t index, size_t* offset, size_t* bytes) {
  ENTER;
  *offset = 0;
  *bytes = f->param_bytes;
  return index == 0 ? kSuccess : refuse(kInvalidValue, "a kernel has one parameter");
}

API cuFuncSetAttribute(Function* f, int attribute, int value) {
  ENTER;
  if (attribute == 9 && value >= -1 && value <= 100) return kSuccess;  // This is the carveout.
  if (attribute != 8 || value < 0) return refuse(kInvalidValue, "attribute %d cannot be %d", attribute, value);
  if (value + f->static_shared > kSharedBytes) {
    return refuse(kInvalidValue, "%d dynamic and %zu static bytes of shared memory exceed %zu", value, f->static_shared, kSharedBytes);
  }
  f->max_dynamic_shared = value;
  return kSuccess;
}

API cuLaunchKernel(Function* f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared_bytes, void* stream, void** params, void**) {
  const unsigned shape[] = {gx, gy, gz, bx, by, bz, shared_bytes};
  return launch(f, shape, stream, params, false);
}

struct LaunchConfig {
  unsigned shape[7];
  void* stream;
  const int* attribute;  // Its first word is the id, and its third the value.
  unsigned attributes;
};

API cuLaunchKernelEx(const LaunchConfig* config, Function* f, void** params, void**) {
  if (config->attributes != 1 || config->attribute[0] != 6) return refuse(kNotSupported, "only dependent launches are emulated");
  return launch(f, config->shape, config->stream, params, config->attribute[2]);
}

}  // namespace emulator

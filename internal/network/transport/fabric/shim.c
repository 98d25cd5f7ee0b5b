//go:build fabric && cgo && linux

#include "shim.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>

#define HEADERS_FROM(major, minor) (FI_MAJOR_VERSION > (major) || (FI_MAJOR_VERSION == (major) && FI_MINOR_VERSION >= (minor)))

// TRY returns from a set-up function if a call fails, and notes which it was.
#define TRY(function, ...)                 \
  do {                                     \
    int result = function(__VA_ARGS__);    \
    if (result < 0) {                      \
      p->failed_call = #function;                 \
      return result;                       \
    }                                      \
  } while (0)

// These are all of libfabric's functions that are used and are not inline.
static __typeof__(fi_getinfo) *getinfo;
static __typeof__(fi_freeinfo) *freeinfo;
static __typeof__(fi_dupinfo) *dupinfo;
static __typeof__(fi_fabric) *open_fabric;
static __typeof__(fi_strerror) *error_text;

// The version that is asked for is the older of the headers' and the library's.
static uint32_t api_version;

static const char *load(const char *name) {
  static char error[512];
  void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
  uint32_t (*version)(void);
  if (!library || !(version = dlsym(library, "fi_version")) || !(getinfo = dlsym(library, "fi_getinfo")) ||
      !(freeinfo = dlsym(library, "fi_freeinfo")) || !(dupinfo = dlsym(library, "fi_dupinfo")) ||
      !(open_fabric = dlsym(library, "fi_fabric")) || !(error_text = dlsym(library, "fi_strerror"))) {
    snprintf(error, sizeof error, "%s", dlerror());
    return error;
  }
  api_version = FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION);
  if (version() < api_version) api_version = version();

  // The first query loads the providers. This one matches none of them.
  struct fi_info *list = NULL;
  if (shim_getinfo("none", NULL, false, &list) == 0) freeinfo(list);
  return NULL;
}

extern char **environ;

// libfabric's cache of registrations watches memory by rewriting the first bytes of
// libc's brk, mmap and munmap whenever a first domain opens or a last one closes.
// A thread that is inside one of them then resumes in mid-instruction and crashes.
// Regions are registered once, so they need no cache. The library reads this
// variable once, as it starts. It is the one that fails nobody else in the process:
// EFA sets a count of its own, and refuses to open a cache that has no monitor.
#define CACHE_COUNT "FI_MR_CACHE_MAX_COUNT"

// Before Linux 5.13, the EFA provider aborts the process at a fork unless this variable
// was set when it started. Later kernels need no help, and the provider then ignores it.
// It also aborts if the variable is set beside a request for huge pages.
#define FORK_SAFE "FI_EFA_FORK_SAFE"

// add_variable returns whether it has added the assignment. setenv could free the list
// under another thread's getenv, so the list is replaced and never freed.
static bool add_variable(char *assignment) {
  char **old = environ;
  size_t n = 0;
  while (old && old[n]) n++;
  char **list = calloc(n + 2, sizeof *list);
  if (!list) return false;
  for (size_t i = 0; i < n; i++) list[i] = old[i];
  list[n] = assignment;
  __atomic_store_n(&environ, list, __ATOMIC_RELEASE);
  return true;
}

// Some providers' libraries replace signal handlers when they are loaded. Go needs
// its own back, or a nil dereference or a SIGTERM kills the process.
const char *shim_load(const char *name) {
  struct sigaction saved[SIGSYS + 1];
  for (int s = 1; s <= SIGSYS; s++) sigaction(s, NULL, &saved[s]);
  bool no_cache = !getenv(CACHE_COUNT) && !getenv("FI_MR_CACHE_MONITOR") && add_variable(CACHE_COUNT "=0");
  bool fork_safe = !getenv(FORK_SAFE) && !getenv("FI_EFA_USE_HUGE_PAGE") && !getenv("RDMAV_HUGEPAGES_SAFE") && add_variable(FORK_SAFE "=1");
  const char *error = load(name);
  if (no_cache) unsetenv(CACHE_COUNT);
  if (fork_safe) unsetenv(FORK_SAFE);
  for (int s = 1; s <= SIGSYS; s++) sigaction(s, &saved[s], NULL);
  return error;
}

const char *shim_strerror(int error) { return error_text(error); }

int shim_getinfo(const char *provider, const char *source, bool gpu, struct fi_info **list) {
  struct fi_info *hints = dupinfo(NULL);
  if (!hints) return -FI_ENOMEM;
  hints->caps = FI_RMA | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE | FI_REMOTE_COMM | (gpu ? FI_HMEM : 0);
  hints->mode = FI_CONTEXT | FI_CONTEXT2;
  hints->ep_attr->type = FI_EP_RDM;
  hints->tx_attr->op_flags = FI_TRANSMIT_COMPLETE;
  hints->domain_attr->threading = FI_THREAD_DOMAIN;
  hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
  hints->domain_attr->cq_data_size = sizeof(uint32_t);
  hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT | FI_MR_HMEM;
  if (provider) hints->fabric_attr->prov_name = strdup(provider);
  int result = getinfo(api_version, source, NULL, source ? FI_SOURCE : 0, hints, list);
  freeinfo(hints);
  return result;
}

void shim_freeinfo(struct fi_info *list) { freeinfo(list); }

// restrict_endpoint keeps the provider from making CUDA calls, which could
// deadlock with the caller's, and from using shared memory, with which EFA has no
// descriptor to wait on. Before 1.18 a provider offers FI_HMEM only if it needs no
// such calls.
static int restrict_endpoint(shim_port *p, bool gpu) {
  bool no = false;
  (void)no, (void)gpu, (void)p;
#if HEADERS_FROM(1, 19)
  if (api_version >= FI_VERSION(1, 19)) fi_setopt(&p->ep->fid, FI_OPT_ENDPOINT, FI_OPT_SHARED_MEMORY_PERMITTED, &no, sizeof no);
#endif
#if HEADERS_FROM(1, 18)
  if (gpu && api_version >= FI_VERSION(1, 18)) TRY(fi_setopt, &p->ep->fid, FI_OPT_ENDPOINT, FI_OPT_CUDA_API_PERMITTED, &no, sizeof no);
#endif
  return 0;
}

int shim_open(shim_port *p, struct fi_info *info, bool gpu, bool wait) {
  p->wait_fd = -1;
  p->failed_call = "fi_dupinfo";
  if (!(p->info = dupinfo(info))) return -FI_ENOMEM;
  p->split = strcmp(info->fabric_attr->prov_name, "tcp;ofi_rxm") == 0;
  struct fi_cq_attr cq_attr = {.size = 4 * SHIM_CONTEXTS, .format = FI_CQ_FORMAT_DATA, .wait_obj = wait ? FI_WAIT_FD : FI_WAIT_NONE};
  struct fi_av_attr av_attr = {.type = FI_AV_TABLE};
  TRY(open_fabric, p->info->fabric_attr, &p->fabric, NULL);
  TRY(fi_domain, p->fabric, p->info, &p->domain, NULL);
  TRY(fi_cq_open, p->domain, &cq_attr, &p->cq, NULL);
  TRY(fi_av_open, p->domain, &av_attr, &p->av, NULL);
  TRY(fi_endpoint, p->domain, p->info, &p->ep, NULL);
  int restricted = restrict_endpoint(p, gpu);
  if (restricted < 0) return restricted;
  TRY(fi_ep_bind, p->ep, &p->cq->fid, FI_TRANSMIT | FI_RECV);
  TRY(fi_ep_bind, p->ep, &p->av->fid, 0);
  TRY(fi_enable, p->ep);
  if (wait) TRY(fi_control, &p->cq->fid, FI_GETWAIT, &p->wait_fd);
  p->name_bytes = sizeof p->name;
  TRY(fi_getname, &p->ep->fid, p->name, &p->name_bytes);
  return 0;
}

static void close_fid(void *object, int *first_error) {
  int result = object ? fi_close(object) : 0;  // Every object starts with its fid.
  if (*first_error == 0) *first_error = result;
}

// The endpoint goes first, so that nothing uses a region when it is closed, unless
// the regions are bound to the endpoint.
int shim_close(shim_port *p) {
  int error = 0;
  bool bound = p->info && (p->info->domain_attr->mr_mode & FI_MR_ENDPOINT);
  if (!bound) close_fid(p->ep, &error);
  for (int i = 0; i < SHIM_REGIONS; i++) close_fid(p->mrs[i], &error);
  if (bound) close_fid(p->ep, &error);
  close_fid(p->av, &error);
  close_fid(p->cq, &error);
  close_fid(p->domain, &error);
  close_fid(p->fabric, &error);
  if (p->info) freeinfo(p->info);
  memset(p, 0, sizeof *p);
  return error;
}

int shim_register(shim_port *p, int region, uintptr_t addr, size_t bytes, int ordinal, int dmabuf, uint64_t key) {
  // A library that is newer than the headers finds zeros in the fields it added.
  union {
    char room[512];
    struct fi_mr_attr attr;
  } u = {0};
  struct iovec iov = {(void *)addr, bytes};
  size_t key_bytes = p->info->domain_attr->mr_key_size;
  uint64_t flags = 0;
  u.attr.mr_iov = &iov;
  u.attr.iov_count = 1;
  // The flush reads a region, and EFA may carry out a write as a read by its target.
  u.attr.access = FI_WRITE | FI_READ | FI_REMOTE_WRITE | FI_REMOTE_READ;
  u.attr.requested_key = key_bytes >= sizeof key ? key : (uint64_t)region;
  if (ordinal >= 0) {
    u.attr.iface = FI_HMEM_CUDA;
    u.attr.device.cuda = ordinal;
  }
  (void)dmabuf;
#if HEADERS_FROM(1, 20)
  struct fi_mr_dmabuf buffer = {.fd = dmabuf, .offset = 0, .len = bytes, .base_addr = (void *)addr};
  if (dmabuf >= 0 && api_version >= FI_VERSION(1, 20)) {
    u.attr.dmabuf = &buffer;
    flags = FI_MR_DMABUF;
  }
#endif
  struct fid_mr *mr;
  TRY(fi_mr_regattr, p->domain, &u.attr, flags, &mr);
  if (p->mrs[region]) fi_close(&p->mrs[region]->fid);  // An earlier try got this far.
  p->mrs[region] = mr;
  if (p->info->domain_attr->mr_mode & FI_MR_ENDPOINT) {
    TRY(fi_mr_bind, mr, &p->ep->fid, 0);
    TRY(fi_mr_enable, mr);
  }
  p->descriptors[region] = fi_mr_desc(mr);
  p->keys[region] = fi_mr_key(mr);
  return 0;
}

int shim_insert(shim_port *p, const void *name, fi_addr_t *address) {
  int inserted = fi_av_insert(p->av, name, 1, address, 0, NULL);
  return inserted == 1 ? 0 : inserted < 0 ? inserted : -FI_EADDRNOTAVAIL;
}

// A write completes only when the peer's endpoint has it, so closing this one
// afterwards loses nothing.
int shim_write(shim_port *p, int index, int region, uintptr_t local, size_t bytes, fi_addr_t peer, uint64_t remote, uint64_t key, uint32_t data) {
  struct iovec source = {(void *)local, bytes};
  struct fi_rma_iov target = {remote, bytes, key};
  struct fi_msg_rma message = {
      .msg_iov = &source, .desc = &p->descriptors[region], .iov_count = 1, .addr = peer,
      .rma_iov = &target, .rma_iov_count = 1, .context = &p->contexts[index], .data = data,
  };
  const uint64_t flags = FI_REMOTE_CQ_DATA | FI_COMPLETION | FI_TRANSMIT_COMPLETE;
  if (!p->split) return fi_writemsg(p->ep, &message, flags);
  message.context = NULL;
  int result = fi_writemsg(p->ep, &message, 0);
  if (result < 0) return result;
  source.iov_len = target.len = 0;
  message.context = &p->contexts[index];
  // The bytes are on their way, so the caller must not try them on another rail.
  result = fi_writemsg(p->ep, &message, flags);
  return result == -FI_EAGAIN ? -FI_ENOBUFS : result;
}

int shim_read_byte(shim_port *p, int index, int region, uintptr_t local, fi_addr_t peer, uint64_t remote, uint64_t key) {
  return fi_read(p->ep, (void *)local, 1, p->descriptors[region], peer, remote, key, &p->contexts[index]);
}

static int32_t index_of(shim_port *p, void *context) {
  uintptr_t index = ((uintptr_t)context - (uintptr_t)p->contexts) / sizeof p->contexts[0];
  return index < SHIM_CONTEXTS ? (int32_t)index : -1;
}

static int poll_error(shim_port *p) {
  union {
    char room[256];
    struct fi_cq_err_entry entry;
  } u = {0};
  int n = fi_cq_readerr(p->cq, &u.entry, 0);
  if (n <= 0) return n == -FI_EAGAIN ? 0 : n;
  char buffer[sizeof p->detail] = "";
  const char *detail = fi_cq_strerror(p->cq, u.entry.prov_errno, u.entry.err_data, buffer, sizeof buffer);
  snprintf(p->detail, sizeof p->detail, "%s", detail ? detail : "");
  p->events[0] = (shim_event){.index = index_of(p, u.entry.op_context), .error = u.entry.err ? abs(u.entry.err) : FI_EOTHER};
  return 1;
}

int shim_poll(shim_port *p) {
  struct fi_cq_data_entry entries[SHIM_BATCH];
  int n = fi_cq_read(p->cq, entries, SHIM_BATCH);
  if (n == -FI_EAVAIL) return poll_error(p);
  if (n < 0) return n == -FI_EAGAIN ? 0 : n;
  int kept = 0;
  for (int i = 0; i < n; i++) {
    int32_t index = entries[i].flags & FI_REMOTE_WRITE ? -1 : index_of(p, entries[i].op_context);
    if (index >= 0 || (entries[i].flags & FI_REMOTE_CQ_DATA)) p->events[kept++] = (shim_event){.index = index, .data = entries[i].data};
  }
  return kept;
}

int shim_trywait(shim_port *p) {
  struct fid *fid = &p->cq->fid;
  return fi_trywait(p->fabric, &fid, 1);
}

// The C side of package fabric. Functions return 0, a count, or a negative
// libfabric error number.
#ifndef SHUNTER_FABRIC_SHIM_H
#define SHUNTER_FABRIC_SHIM_H

#include <stdbool.h>
#include <stdint.h>

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_errno.h>

enum {
  SHIM_REGIONS = 65,  // The caller's, and the transport's own.
  SHIM_CONTEXTS = 1024,  // Unfinished operations on one port.
  SHIM_BATCH = 64,    // Completions in one poll.
  SHIM_NAME_BYTES = 256,
};

// A shim_event is an arrival if index is negative, and else the end of an operation.
typedef struct {
  int32_t index;
  uint32_t data;
  int32_t error;  // If this is not 0, the port's detail says more.
} shim_event;

// A shim_port is one endpoint. Go allocates it zeroed, outside its own heap.
typedef struct {
  struct fi_info *info;
  struct fid_fabric *fabric;
  struct fid_domain *domain;
  struct fid_cq *cq;
  struct fid_av *av;
  struct fid_ep *ep;
  struct fid_mr *mrs[SHIM_REGIONS];
  void *descriptors[SHIM_REGIONS];
  uint64_t keys[SHIM_REGIONS];
  // tcp;ofi_rxm crashes if a connection ends amid a write that has completion data.
  // It keeps writes in order, so there the data follows in an empty write.
  bool split;
  int wait_fd;       // It is -1 if the provider offers none.
  const char *failed_call;  // The call that failed during set-up.
  char name[SHIM_NAME_BYTES];
  size_t name_bytes;
  char detail[256];
  shim_event events[SHIM_BATCH];
  struct fi_context2 contexts[SHIM_CONTEXTS];
} shim_port;

// shim_load returns NULL, or why the library cannot be used. It is called once.
const char *shim_load(const char *name);
const char *shim_strerror(int error);

// shim_getinfo lists the endpoints that would do. provider and source may be NULL.
int shim_getinfo(const char *provider, const char *source, bool gpu, struct fi_info **list);
void shim_freeinfo(struct fi_info *list);

// shim_open makes an enabled endpoint. shim_close must follow, even on failure.
int shim_open(shim_port *p, struct fi_info *info, bool gpu, bool wait);
int shim_close(shim_port *p);

// shim_register registers host memory if ordinal is negative, and else GPU memory,
// by its dma-buf unless that is -1. The provider may ignore key.
int shim_register(shim_port *p, int region, uintptr_t addr, size_t bytes, int ordinal, int dmabuf, uint64_t key);
int shim_insert(shim_port *p, const void *name, fi_addr_t *address);

int shim_write(shim_port *p, int index, int region, uintptr_t local, size_t bytes, fi_addr_t peer, uint64_t remote, uint64_t key, uint32_t data);
int shim_read_byte(shim_port *p, int index, int region, uintptr_t local, fi_addr_t peer, uint64_t remote, uint64_t key);

// shim_poll fills the port's events.
int shim_poll(shim_port *p);
// shim_trywait returns 0 if it is safe to block on wait_fd.
int shim_trywait(shim_port *p);

#endif

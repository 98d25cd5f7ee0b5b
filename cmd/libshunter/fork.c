// A forked child has none of the Go runtime's threads, so it must never call Go. This file
// has all the code that runs in a child: the fork handlers and the library's entry points.

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "_cgo_export.h"

// These two are defined and explained in internal/sys/nofork.
struct entry {
  uint64_t device, inode, address, bytes;
};

struct table {
  _Atomic int32_t forking, opening;
  const struct entry* first;
  int64_t length;
};

// The table is null until Go has started, and again in a child.
static struct table* _Atomic table;
// This is the table as it was when this thread began its fork.
static _Thread_local struct table* held;
static int forked;

void useTable(uintptr_t address) { table = (struct table*)address; }

static void before_fork(void) {
  if (!(held = table)) return;
  ++held->forking;
  while (held->opening > 0) nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL);
}

static void in_parent(void) {
  if (held) --held->forking;
}

static void in_child(void) {
  forked = 1;
  table = NULL;
  for (int fd = 0; held && fd < held->length; fd++) {
    const struct entry* e = &held->first[fd];
    struct stat now;
    if (e->inode == 0 || fstat(fd, &now) != 0 || now.st_ino != e->inode || (uint64_t)now.st_dev != e->device) continue;
    close(fd);
    // The addresses stay reserved, so that a tensor in them cannot come to show other memory.
    if (e->bytes > 0) mmap((void*)e->address, e->bytes, PROT_NONE, MAP_PRIVATE | MAP_ANON | MAP_FIXED, -1, 0);
  }
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(before_fork, in_parent, in_child); }

// In a child, every call has this status, and every request this answer.
static const int64_t kForkedStatus = INT64_MIN;
static const char kForkedAnswer[] =
    "{\"Failure\": {\"Kind\": \"\", \"Message\": \"this process was forked from one that had already made a Buffer or an "
    "ExpertGroup, and can neither use that nor make another; fork before making one, or use the 'spawn' start method\"}}";

int shunterForked(void) { return forked; }

int64_t shunterCall(int64_t* block) { return forked ? kForkedStatus : goCall(block); }

int64_t shunterBegin(int64_t* block) { return forked ? kForkedStatus : goBegin(block); }

int64_t shunterResume(void) { return forked ? kForkedStatus : goResume(); }

void shunterAbandon(void) {
  if (!forked) goAbandon();
}

char* shunterControl(char* request) { return forked ? strdup(kForkedAnswer) : goControl(request); }

void shunterFree(char* text) { free(text); }

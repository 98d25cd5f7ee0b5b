// Dispatch and combine by rank over MPI_Alltoallv, as a baseline for
// `shunter bench`. compare.sh builds and runs it.
//
// It is given every advantage that the layout allows. The plan is made
// beforehand. A row is packed once per (token, rank) and is received straight
// into the output. A combine sends straight from the experts' rows, and sums in
// FP32. All ranks must share a clock, and so a machine.
//
//   alltoallv TOKENS HIDDEN TOPK EXPERTS ITERATIONS
#define _GNU_SOURCE
#include <mpi.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { MAX_RANKS = 64, MAX_TOPK = 64, SUM_BLOCK = 512 };

typedef uint16_t bf16;

// A choice travels beside each copy of its token's row.
typedef struct {
  int32_t expert;
  float weight;
} Choice;

// Parts says which rows of a buffer belong to each rank.
typedef struct {
  int counts[MAX_RANKS], starts[MAX_RANKS], total;
} Parts;

static int self, ranks, tokens, hidden, topk, experts;
static MPI_Datatype row_type, choices_type;
static Parts sent, received;
// By token, then rank: the token's row among those sent, or -1.
static int *places;
static bf16 *input, *packed, *dispatched, *expert_rows, *combined;
static Choice *choices, *packed_choices, *received_choices;
static int64_t *out_ids;
static float *out_weights;

static void fail(const char *why) {
  fprintf(stderr, "alltoallv: rank %d: %s\n", self, why);
  MPI_Abort(MPI_COMM_WORLD, 1);
  exit(1);
}

// allocate asks for huge pages, as Shunter does for its callers.
static void *allocate(size_t count, size_t size) {
  size_t bytes = count * size + 1;
  void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) fail("out of memory");
  madvise(memory, bytes, MADV_HUGEPAGE);
  return memory;
}

static bf16 *row(bf16 *rows, int index) { return rows + (size_t)index * hidden; }

static inline float widen(bf16 x) {
  uint32_t bits = (uint32_t)x << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// narrow rounds a finite value to the nearest BF16, with ties to even.
static inline bf16 narrow(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return (bf16)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

// The inputs are functions of their position, so any rank can check its results.
static uint64_t mix(uint64_t x) {
  x = (x ^ x >> 31) * 0x9E3779B97F4A7C15u;
  x = (x ^ x >> 29) * 0xD6E8FEB86659FD93u;
  return x ^ x >> 32;
}

static uint64_t key(int source, int token) { return mix((uint64_t)(source + 1) << 32 | (uint32_t)token); }

// value is what a token holds when owner is -1, and else what that rank returns.
static bf16 value(uint64_t token_key, int owner, int channel) {
  return (bf16)(0x3C00 | (mix(token_key + ((uint64_t)(owner + 1) << 32) + channel) & 0x83FF));
}

// choose draws different experts, all equally likely.
static void choose(uint64_t state, Choice *out) {
  for (int n = 0; n < topk;) {
    state = mix(state + 1);
    out[n] = (Choice){(int32_t)(state % experts), (float)(state >> 40) / (1 << 24)};
    int earlier = 0;
    while (out[earlier].expert != out[n].expert) earlier++;
    n += earlier == n;
  }
}

static int first_expert(int rank) { return rank * experts / ranks; }

static bool holds(int rank, int expert) { return expert >= first_expert(rank) && expert < first_expert(rank + 1); }

static bool goes_to(const Choice *of_token, int rank) {
  for (int k = 0; k < topk; k++)
    if (holds(rank, of_token[k].expert)) return true;
  return false;
}

static void add_up(Parts *parts) {
  for (int rank = 0; rank < ranks; rank++) {
    parts->starts[rank] = parts->total;
    parts->total += parts->counts[rank];
  }
}

static void plan(void) {
  choices = allocate((size_t)tokens * topk, sizeof *choices);
  places = allocate((size_t)tokens * ranks, sizeof *places);
  input = allocate((size_t)tokens * hidden, sizeof(bf16));
  for (int token = 0; token < tokens; token++) {
    uint64_t token_key = key(self, token);
    choose(token_key, choices + token * topk);
    for (int rank = 0; rank < ranks; rank++)
      places[token * ranks + rank] = goes_to(choices + token * topk, rank) ? sent.counts[rank]++ : -1;
    for (int i = 0; i < hidden; i++) row(input, token)[i] = value(token_key, -1, i);
  }
  MPI_Alltoall(sent.counts, 1, MPI_INT, received.counts, 1, MPI_INT, MPI_COMM_WORLD);
  add_up(&sent);
  add_up(&received);
  for (int i = 0; i < tokens * ranks; i++)
    if (places[i] >= 0) places[i] += sent.starts[i % ranks];

  packed = allocate((size_t)sent.total * hidden, sizeof(bf16));
  packed_choices = allocate((size_t)sent.total * topk, sizeof(Choice));
  dispatched = allocate((size_t)received.total * hidden, sizeof(bf16));
  received_choices = allocate((size_t)received.total * topk, sizeof(Choice));
  out_ids = allocate((size_t)received.total * topk, sizeof *out_ids);
  out_weights = allocate((size_t)received.total * topk, sizeof *out_weights);
  expert_rows = allocate((size_t)received.total * hidden, sizeof(bf16));
  combined = allocate((size_t)tokens * hidden, sizeof(bf16));
}

static void exchange(const void *from, const Parts *out, void *to, const Parts *in, MPI_Datatype type) {
  MPI_Alltoallv(from, out->counts, out->starts, type, to, in->counts, in->starts, type, MPI_COMM_WORLD);
}

static void dispatch(void) {
  for (int token = 0; token < tokens; token++) {
    for (int rank = 0; rank < ranks; rank++) {
      int place = places[token * ranks + rank];
      if (place < 0) continue;
      // This rank's own rows go straight to the output.
      bf16 *to = rank == self ? row(dispatched, place - sent.starts[self] + received.starts[self]) : row(packed, place);
      memcpy(to, row(input, token), hidden * sizeof(bf16));
      memcpy(packed_choices + (size_t)place * topk, choices + token * topk, topk * sizeof(Choice));
    }
  }
  exchange(packed_choices, &sent, received_choices, &received, choices_type);
  Parts out = sent, in = received;
  out.counts[self] = in.counts[self] = 0;
  exchange(packed, &out, dispatched, &in, row_type);
  int first = first_expert(self), end = first_expert(self + 1);
  for (size_t i = 0; i < (size_t)received.total * topk; i++) {
    Choice choice = received_choices[i];
    bool local = choice.expert >= first && choice.expert < end;
    out_ids[i] = local ? choice.expert - first : -1;
    out_weights[i] = local ? choice.weight : 0;
  }
}

// sum works in blocks that stay in the cache, with loops that the compiler vectorizes.
static void sum(bf16 *restrict to, const bf16 *const *terms, int count) {
  for (int at = 0; at < hidden; at += SUM_BLOCK) {
    int n = hidden - at < SUM_BLOCK ? hidden - at : SUM_BLOCK;
    float sums[SUM_BLOCK];
    for (int i = 0; i < n; i++) sums[i] = widen(terms[0][at + i]);
    for (int term = 1; term < count; term++)
      for (int i = 0; i < n; i++) sums[i] += widen(terms[term][at + i]);
    for (int i = 0; i < n; i++) to[at + i] = narrow(sums[i]);
  }
}

static void combine(void) {
  // This rank's own rows are read where they lie.
  Parts out = received, in = sent;
  out.counts[self] = in.counts[self] = 0;
  exchange(expert_rows, &out, packed, &in, row_type);
  for (int token = 0; token < tokens; token++) {
    const bf16 *terms[MAX_RANKS];
    int count = 0;
    for (int rank = 0; rank < ranks; rank++) {
      int place = places[token * ranks + rank];
      if (place < 0) continue;
      terms[count++] = rank == self ? row(expert_rows, place - sent.starts[self] + received.starts[self]) : row(packed, place);
    }
    if (count > 0) sum(row(combined, token), terms, count);
  }
}

// check_dispatch also writes the rows that the experts give back.
static void check_dispatch(void) {
  int index = 0;
  for (int source = 0; source < ranks; source++) {
    for (int token = 0; token < tokens; token++) {
      uint64_t token_key = key(source, token);
      Choice theirs[MAX_TOPK];
      choose(token_key, theirs);
      if (!goes_to(theirs, self)) continue;
      for (int i = 0; i < hidden; i++) {
        if (row(dispatched, index)[i] != value(token_key, -1, i)) fail("a dispatched row is wrong");
        row(expert_rows, index)[i] = value(token_key, self, i);
      }
      for (int k = 0; k < topk; k++) {
        bool local = holds(self, theirs[k].expert);
        if (out_ids[index * topk + k] != (local ? theirs[k].expert - first_expert(self) : -1) ||
            out_weights[index * topk + k] != (local ? theirs[k].weight : 0))
          fail("a dispatched id or weight is wrong");
      }
      index++;
    }
  }
  if (index != received.total) fail("the number of dispatched rows is wrong");
}

static void check_combine(void) {
  for (int token = 0; token < tokens; token++) {
    uint64_t token_key = key(self, token);
    for (int i = 0; i < hidden; i++) {
      float want = 0;
      for (int rank = 0; rank < ranks; rank++)
        if (places[token * ranks + rank] >= 0) want += widen(value(token_key, rank, i));
      if (row(combined, token)[i] != narrow(want)) fail("a combined row is wrong");
    }
  }
}

static double now_us(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int ascending(const void *a, const void *b) {
  double x = *(const double *)a, y = *(const double *)b;
  return (x > y) - (x < y);
}

// median_us times a call from the first rank's start to the last rank's end,
// after two calls that warm up.
static double median_us(void (*call)(void), int iterations) {
  double *times = allocate(iterations, sizeof *times);
  for (int i = -2; i < iterations; i++) {
    MPI_Barrier(MPI_COMM_WORLD);
    double span[2] = {-now_us()};
    call();
    span[1] = now_us();
    MPI_Allreduce(MPI_IN_PLACE, span, 2, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    if (i >= 0) times[i] = span[0] + span[1];
  }
  qsort(times, iterations, sizeof *times, ascending);
  return (times[(iterations - 1) / 2] + times[iterations / 2]) / 2;
}

static int argument(const char *text, int most) {
  char *end;
  long n = strtol(text, &end, 10);
  if (*end != '\0' || n < 1 || n > most) fail("an argument is not a whole number within its limit");
  return (int)n;
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &self);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  if (argc != 6) fail("give TOKENS HIDDEN TOPK EXPERTS ITERATIONS");
  tokens = argument(argv[1], 1 << 18);
  hidden = argument(argv[2], 1 << 19);
  topk = argument(argv[3], MAX_TOPK);
  experts = argument(argv[4], 1 << 14);
  int iterations = argument(argv[5], 1 << 20);
  if (ranks > MAX_RANKS || topk > experts) fail("there are over 64 ranks, or fewer experts than top-k");
  MPI_Type_contiguous(hidden, MPI_UINT16_T, &row_type);
  MPI_Type_contiguous(topk * (int)sizeof(Choice), MPI_BYTE, &choices_type);
  MPI_Type_commit(&row_type);
  MPI_Type_commit(&choices_type);
  MPI_Comm node;
  int node_ranks;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
  MPI_Comm_size(node, &node_ranks);

  plan();
  double dispatch_us = median_us(dispatch, iterations);
  check_dispatch();
  double combine_us = median_us(combine, iterations);
  check_combine();
  MPI_Barrier(MPI_COMM_WORLD);
  if (self == 0)
    printf("{\"verified\": true, \"ranks\": %d, \"ranks_per_node\": %d, \"dispatch\": {\"median_us\": %.0f}, \"combine\": {\"median_us\": %.0f}}\n",
           ranks, node_ranks, dispatch_us, combine_us);
  MPI_Finalize();
  return 0;
}

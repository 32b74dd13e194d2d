// The types through which a compiled kernel and the runtime talk to each other.
#pragma once
#include <stdint.h>

#define KNOBS_ABI 2

typedef int8_t i8;
typedef int16_t i16;
typedef int32_t i32;
typedef int64_t i64;
typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef float f32;
typedef double f64;

union argument {
  i64 integer; // also a pointer
  f64 real;
};

enum checks { CHECK_NOTHING, CHECK_ALL, CHECK_WRITES };

// Bytes that all belong to one argument: of the `span` from `start` on, the first `piece` in every `period`.
// Without gaps, all three are the same. With gaps along several axes, the rest of the tensor lies beyond.
struct range {
  u64 start, span, piece, period;
};

#define END_OF_ORIGINS (-1)

// A load, store or atomic in the kernel's source.
struct access {
  enum { LOAD, STORE, ATOMIC } kind;
  u32 size; // of one element
  const char *file;
  i32 line;
  i32 origins[]; // the arguments that its pointer may be derived from; none if it may come from elsewhere
};

enum failure_kind { NO_FAILURE, ASSERTION, OUT_OF_BOUNDS, OUT_OF_MEMORY };

struct failure {
  enum failure_kind kind;
  const char *message;
  const struct access *access; // what was refused, if anything, and its first address outside
  u64 address;
};

// One instance of the kernel in the grid.
struct program {
  i32 id[3], grid[3];
  const union argument *arguments;
  char *arena; // this thread's memory for tiles, aligned to 64 bytes
  const struct range *ranges; // one for each argument, if the kernel checks bounds
  const struct bounds *bounds; // for `allows`
  // Returns whether each element of a run lies in some argument. If one does not, it sets `failure`.
  int (*allows)(struct program *, const struct access *, u64 address, i64 step, i64 length);
  const int *launch_failed;
  struct failure failure;
};

// Every kernel exports one of these, named `knobs_kernel`.
struct kernel {
  i32 abi;
  const char *features; // the instruction sets that it needs, by their names in /proc/cpuinfo
  const char *name;
  void (*run)(struct program *);
  const char *arguments; // a letter for each: p(ointer), i(nteger) or f(loat)
  u64 arena_size;
  enum checks checks_bounds;
  i32 may_wait; // for another program, so it needs its threads however short it is
};

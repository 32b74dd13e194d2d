// What a compiled kernel and the runtime know about each other.
#pragma once
#include <stdint.h>

#define KNOBS_ABI 1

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

// The addresses of one argument tensor: from `start` up to, but not including, `end`.
struct extent {
  u64 start, end;
};

enum failure_kind { NO_FAILURE, ASSERTION, OUT_OF_BOUNDS, OUT_OF_MEMORY };

struct failure {
  enum failure_kind kind;
  const char *message;
  const char *access; // "load", "store" or "atomic" if `address` and `size` say what was touched
  u64 address, size;
};

// One instance of the kernel in the grid.
struct program {
  i32 id[3], grid[3];
  const union argument *arguments;
  char *arena; // this thread's memory for tiles, aligned to 64 bytes
  const struct extent *extents;
  i64 extent_count;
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
  i32 checks_bounds;
  i32 may_wait; // for another program, so it needs its threads however short it is
};

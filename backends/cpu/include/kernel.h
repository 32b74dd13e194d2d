// The header that every generated kernel includes. It reads no large system header: that doubles a compile's time.
#pragma once
#include "abi.h"

#define INLINE static inline __attribute__((always_inline, unused))
#define OUTLINE static __attribute__((noinline, unused))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)

// These promise that the iterations of the next loop are independent. A short loop is unrolled once it is vector code,
// so that the arrays which it touches can live in registers.
#ifdef __clang__
#define VECTORIZE _Pragma("clang loop vectorize(assume_safety)")
#define VECTORIZE_SHORT
#else
#define VECTORIZE _Pragma("GCC ivdep") _Pragma("GCC unroll 1")
#define VECTORIZE_SHORT _Pragma("GCC ivdep") _Pragma("GCC unroll 4")
#endif

#include "processor.h"
#include "numbers.h"
#include "functions.h"
#include "runs.h"

#define KERNEL(...) \
  __attribute__((visibility("default"))) const struct kernel knobs_kernel = { \
      .abi = KNOBS_ABI, .features = FEATURES, __VA_ARGS__}

// Ends the program with a `struct failure`.
#define FAIL(...) \
  do { \
    program->failure = (struct failure){__VA_ARGS__}; \
    return; \
  } while (0)

// Ends the program if the launch has failed. It stands in each round of a loop that waits for another program, which
// would then never finish. That one may also have changed memory, so the compiler must load everything again.
#define STOP_IF_FAILED() \
  do { \
    if (__atomic_load_n(program->launch_failed, __ATOMIC_RELAXED)) return; \
    if (++rounds % 1024 == 0) sched_yield(); /* There may be more threads than cores. */ \
    __asm__ volatile("" ::: "memory"); \
  } while (0)

// Ends the program before an access that is out of bounds. `settled` is a quick proof that it is not.
#define CHECK_ACCESS(settled, access, address, step, length) \
  do { \
    if (!LIKELY(settled) && !program->allows(program, access, address, step, length)) return; \
  } while (0)

// Returns whether `size` bytes at `address` lie in one piece of `range`.
INLINE int in_range(struct range range, u64 address, u64 size) {
  u64 offset = address - range.start, last = range.piece - size;
  if (!LIKELY(range.piece >= size)) return 0;
  return LIKELY(offset <= last) || (offset < range.span && offset % range.period <= last);
}

int dprintf(int descriptor, const char *format, ...);
int sched_yield(void);

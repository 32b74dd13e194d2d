// What every generated kernel includes. It reads no large system header: they would double the time of a compile.
#pragma once
#include "abi.h"

#define INLINE static inline __attribute__((always_inline, unused))
#define OUTLINE static __attribute__((noinline, unused))
#define LIKELY(condition) __builtin_expect(!!(condition), 1)

// The iterations of the next loop do not depend on each other. A short loop is unrolled once it is vector code, so
// that the arrays which it touches can live in registers.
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

#define FAIL(...) \
  do { \
    program->failure = (struct failure){__VA_ARGS__}; \
    return; \
  } while (0)

// Each round of a loop that waits for another program. That one may have failed, and will then never finish. If it
// has not, it may have changed memory, so the compiler must not reuse what it loaded in the last round.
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

INLINE int in_range(struct range range, u64 address, u64 size) {
  u64 offset = address - range.start, last = range.piece - size;
  if (!LIKELY(range.piece >= size)) return 0;
  return LIKELY(offset <= last) || (offset < range.span && offset % range.period <= last);
}

int dprintf(int descriptor, const char *format, ...);
int sched_yield(void);

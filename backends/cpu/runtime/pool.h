// Runs a grid on the launching thread and a pool of helper threads. Nothing here touches Python.
//
// The launching thread starts on the grid by itself, and calls for help once the work looks long enough to repay it.
// Each thread then has its own share of the grid, the same from launch to launch, so that its data stays in its
// cache. When that is done it takes from the others'. A share is always taken from the front, and by its owner before
// anything else, so a program may wait for an earlier one.
#pragma once
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>

#include "abi.h"

#define WORTH_HELP_NS 20000 // less work than this is done sooner than a helper gets to it
#define SPIN_NS 500000      // how long a thread stays awake for what it is waiting for
#define CHUNKS 4            // a thread takes this fraction of what is left of a share, so that all finish together
#define MAX_THREADS 1024
#define WATCH_NS 50000000   // how often the launching thread asks whether to give up
#define MAX_STRIDE 16       // it reads the clock for that once in at most so many programs

// The state with which the launching thread asks now and then whether to give up, as after Ctrl-C.
// A launch that is over within `WATCH_NS` never asks.
struct watch {
  int (*gives_up)(struct watch *);
  void *context;
  int gave_up, stride, countdown;
  i64 last_read, due;
};

// One launch.
struct job {
  const struct kernel *kernel;
  struct program first; // what all programs share
  i64 total, threads;
  int failed;
  struct program culprit; // the first program to fail
};

// The shares of the job that has the helpers. The launching thread's is the first.
static struct share {
  _Alignas(64) i64 next;
  i64 end;
} shares[MAX_THREADS];

static struct {
  pthread_mutex_t lock;
  pthread_cond_t posted, drained;
  struct job *job; // open to helpers
  int taken;       // a launch has the helpers; others run alone meanwhile
  i64 helpers, posts, helping;
} pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER};

static pthread_key_t arena_key; // frees a thread's arena when the thread ends
static __thread u64 arena_size;

static i64 read_clock(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static i64 now_ns(void) { return read_clock(CLOCK_MONOTONIC); }

// Returns this thread's arena, grown to `size` bytes if need be, or NULL if there is no memory.
static char *arena_of_thread(u64 size) {
  void *arena = pthread_getspecific(arena_key);
  if (!arena || size > arena_size) {
    free(arena);
    if (posix_memalign(&arena, 64, size + 64)) arena = NULL;
    arena_size = size;
    pthread_setspecific(arena_key, arena);
  }
  return arena;
}

// Ends the job, and keeps `program` as its culprit if it is the first to fail.
static void fail(struct job *job, const struct program *program) {
  if (!__atomic_exchange_n(&job->failed, 1, __ATOMIC_RELAXED)) job->culprit = *program;
}

static void fail_for_memory(struct job *job) { fail(job, &(struct program){.failure = {OUT_OF_MEMORY, ""}}); }

static int has_failed(struct job *job) { return __atomic_load_n(&job->failed, __ATOMIC_RELAXED); }

// These read and set how a thread rounds, and whether it flushes subnormals to zero. torch and some libraries change
// that for the thread that calls them, and a new thread inherits it. Programs always run in the IEEE mode.
#if defined(__x86_64__)
#define IEEE_MODE 0x1F80
#define STATUS_FLAGS 0x3F
static u64 float_mode(void) { return __builtin_ia32_stmxcsr() & ~STATUS_FLAGS; }
static void set_float_mode(u64 mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
#define IEEE_MODE 0
static u64 float_mode(void) {
  u64 mode;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static void set_float_mode(u64 mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#define IEEE_MODE 0
static u64 float_mode(void) { return IEEE_MODE; }
static void set_float_mode(u64 mode) {}
#endif

// Returns whether it is time to ask whether to give up.
// The coarse clock takes a few nanoseconds, and is read less often while it stands still.
static int is_due(struct watch *watch) {
  i64 now = read_clock(CLOCK_MONOTONIC_COARSE);
  if (now != watch->last_read) watch->stride = 1;
  else watch->stride = watch->stride < MAX_STRIDE ? 2 * watch->stride : MAX_STRIDE;
  watch->countdown = watch->stride, watch->last_read = now;
  if (watch->gave_up || now < watch->due) return 0;
  watch->due = now + WATCH_NS;
  return 1;
}

// Ends the job if the watch gives up. As after a failure, each thread finishes the program that it is in.
static void ask_whether_to_give_up(struct job *job, struct program *program, struct watch *watch) {
  watch->gave_up = watch->gives_up(watch);
  if (watch->gave_up) __atomic_store_n(&job->failed, 1, __ATOMIC_RELAXED);
  // The answer came from the user's code, which may have launched a kernel and so moved the arena.
  program->arena = arena_of_thread(job->kernel->arena_size);
  if (!program->arena) fail_for_memory(job);
}

// Runs `count` programs, from number `start` on. A helper has no `watch`.
static void run_programs(struct job *job, struct program *program, i64 start, i64 count, struct watch *watch) {
  u64 mode = float_mode();
  if (mode != IEEE_MODE) set_float_mode(IEEE_MODE);
  i32 *id = program->id, *grid = program->grid;
  id[0] = start % grid[0], id[1] = start / grid[0] % grid[1], id[2] = start / grid[0] / grid[1];
  for (i64 i = 0; i < count && !has_failed(job); i++) {
    job->kernel->run(program);
    if (program->failure.kind) fail(job, program);
    id[0]++;
    if (id[0] == grid[0]) id[0] = 0, id[1]++;
    if (id[1] == grid[1]) id[1] = 0, id[2]++;
    if (!watch) continue;
    watch->countdown--;
    if (watch->countdown <= 0 && is_due(watch)) {
      set_float_mode(mode);
      ask_whether_to_give_up(job, program, watch);
      mode = float_mode();
      set_float_mode(IEEE_MODE);
    }
  }
  if (mode != IEEE_MODE) set_float_mode(mode);
}

// Runs the programs of this thread's share, then of the others', until none is left. Returns how many it ran.
static i64 take_programs(struct job *job, struct program *program, i64 thread, struct watch *watch) {
  i64 done = 0;
  for (i64 turn = 0; turn < job->threads; turn++) {
    struct share *share = &shares[(thread + turn) % job->threads];
    for (i64 start = __atomic_load_n(&share->next, __ATOMIC_RELAXED); start < share->end && !has_failed(job);) {
      i64 count = (share->end - start) / CHUNKS + 1;
      if (!__atomic_compare_exchange_n(&share->next, &start, start + count, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        continue;
      run_programs(job, program, start, count, watch);
      start += count, done += count;
    }
  }
  return done;
}

// Waits a little, without sleeping, for `*counter == value` to become `wanted`.
static void spin(const i64 *counter, i64 value, int wanted) {
  for (i64 deadline = now_ns() + SPIN_NS; now_ns() < deadline; sched_yield())
    for (int i = 0; i < 100; i++) {
      if ((__atomic_load_n(counter, __ATOMIC_ACQUIRE) == value) == wanted) return;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#endif
    }
}

// Takes the pool's lock, at first by spinning: it is held only for a moment, and sleep costs more than a small launch.
static void lock_pool(void) {
  for (int i = 0; i < 1000; i++)
    if (!pthread_mutex_trylock(&pool.lock)) return;
  pthread_mutex_lock(&pool.lock);
}

// Runs one helper thread, which waits for jobs and takes programs from them.
static void *run_helper(void *number) {
  for (i64 thread = (intptr_t)number, seen = 0;;) {
    spin(&pool.posts, seen, 0);
    lock_pool();
    while (pool.posts == seen || !pool.job || thread >= pool.job->threads) {
      seen = pool.posts;
      pthread_cond_wait(&pool.posted, &pool.lock);
    }
    seen = pool.posts;
    struct job *job = pool.job;
    __atomic_add_fetch(&pool.helping, 1, __ATOMIC_RELAXED);
    pthread_mutex_unlock(&pool.lock);

    struct program program = job->first;
    program.arena = arena_of_thread(job->kernel->arena_size);
    if (program.arena) take_programs(job, &program, thread, NULL);
    else fail_for_memory(job);

    lock_pool();
    if (!__atomic_sub_fetch(&pool.helping, 1, __ATOMIC_RELEASE)) pthread_cond_signal(&pool.drained);
    pthread_mutex_unlock(&pool.lock);
  }
  return NULL;
}

// Starts helpers until there are `count`, or the system refuses one. They leave signals to Python's threads.
static void start_helpers(i64 count) {
  sigset_t all, before;
  sigfillset(&all);
  sigdelset(&all, SIGSEGV), sigdelset(&all, SIGBUS), sigdelset(&all, SIGILL), sigdelset(&all, SIGFPE);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (pthread_t thread; pool.helpers < count; pool.helpers++) {
    if (pthread_create(&thread, NULL, run_helper, (void *)(intptr_t)(pool.helpers + 1))) break;
    pthread_setname_np(thread, "knobs-cpu");
    pthread_detach(thread);
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

// Shares out the programs from number `start` on. Returns 0 if another launch has the helpers.
static int call_helpers(struct job *job, i64 start) {
  if (__atomic_exchange_n(&pool.taken, 1, __ATOMIC_ACQUIRE)) return 0;
  if (pool.helpers < job->threads - 1) start_helpers(job->threads - 1);
  if (job->threads > pool.helpers + 1) job->threads = pool.helpers + 1;
  i64 each = (job->total - start) / job->threads, spare = (job->total - start) % job->threads;
  for (i64 thread = 0; thread < job->threads; thread++) {
    shares[thread] = (struct share){start, start + each + (thread < spare)};
    start = shares[thread].end;
  }
  lock_pool();
  pool.job = job;
  __atomic_add_fetch(&pool.posts, 1, __ATOMIC_RELEASE);
  pthread_mutex_unlock(&pool.lock);
  pthread_cond_broadcast(&pool.posted);
  return 1;
}

// Closes the job to helpers, and waits for those that have begun on it.
static void dismiss_helpers(struct job *job, struct program *program, struct watch *watch) {
  lock_pool();
  pool.job = NULL;
  pthread_mutex_unlock(&pool.lock);
  spin(&pool.helping, 0, 1);
  lock_pool();
  while (pool.helping) {
    i64 end = read_clock(CLOCK_REALTIME) + WATCH_NS;
    pthread_cond_timedwait(&pool.drained, &pool.lock, &(struct timespec){end / 1000000000, end % 1000000000});
    pthread_mutex_unlock(&pool.lock);
    if (is_due(watch)) ask_whether_to_give_up(job, program, watch);
    lock_pool();
  }
  pthread_mutex_unlock(&pool.lock);
  __atomic_store_n(&pool.taken, 0, __ATOMIC_RELEASE);
}

// Runs the whole grid. `program_ns` is how long a program took the last time, and is brought up to date.
static void run_job(struct job *job, f64 *program_ns, struct watch *watch) {
  struct program program = job->first;
  program.arena = arena_of_thread(job->kernel->arena_size);
  if (!program.arena) return fail_for_memory(job);
  if (job->threads > job->total) job->threads = job->total;
  if (job->threads > MAX_THREADS) job->threads = MAX_THREADS;
  if (job->total == 1) return run_programs(job, &program, 0, 1, NULL);
  watch->last_read = read_clock(CLOCK_MONOTONIC_COARSE);
  watch->due = watch->last_read + WATCH_NS;
  watch->stride = 1;
  if (job->threads == 1) return run_programs(job, &program, 0, job->total, watch);

  if (job->kernel->may_wait) {
    // If all of its programs can run at once they may count on that, so it waits its turn for the helpers.
    int helped = call_helpers(job, 0);
    while (!helped && job->total == job->threads && !has_failed(job)) {
      nanosleep(&(struct timespec){0, 50000}, NULL);
      if (is_due(watch)) ask_whether_to_give_up(job, &program, watch);
      helped = call_helpers(job, 0);
    }
    if (!helped) return run_programs(job, &program, 0, job->total, watch);
    take_programs(job, &program, 0, watch);
    return dismiss_helpers(job, &program, watch);
  }

  for (i64 done = 0, start = now_ns(); done < job->total && !has_failed(job);) {
    if (done) *program_ns = (f64)(now_ns() - start) / done;
    i64 left = job->total - done, count = 1 + 7 * done < left ? 1 + 7 * done : left;
    if (*program_ns * left > WORTH_HELP_NS && call_helpers(job, done)) {
      done += take_programs(job, &program, 0, watch);
      if (done) *program_ns = (f64)(now_ns() - start) / done;
      return dismiss_helpers(job, &program, watch);
    }
    run_programs(job, &program, done, count, watch);
    done += count;
  }
}

// Empties the pool in a forked child, which has none of its parent's threads.
static void forget_helpers(void) {
  pool = (__typeof__(pool)){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER};
}

static int set_up_pool(void) {
  return pthread_key_create(&arena_key, free) || pthread_atfork(NULL, NULL, forget_helpers);
}

// The threads that run a grid. Nothing here touches Python.
//
// The launching thread starts on the grid by itself, and calls for help once the work looks long enough to repay it.
// Threads take programs in the grid's order, so a program may wait for an earlier one.
#pragma once
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>

#include "abi.h"

#define WORTH_HELP_NS 20000 // less work than this is done sooner than a helper gets to it
#define SPIN_NS 100000      // how long a thread stays awake for what it is waiting for
#define CHUNKS_PER_THREAD 4 // a thread takes this share of what is left, so that all finish together

struct job {
  const struct kernel *kernel;
  struct program first; // what all programs share
  i64 total, threads;
  int failed;
  struct program culprit; // the first program to fail
  _Alignas(64) i64 next;
};

static struct {
  pthread_mutex_t lock;
  pthread_cond_t posted, drained;
  struct job *job;    // open to helpers
  int taken;          // a launch has the helpers; others run alone meanwhile
  i64 workers, seats; // threads that exist, and how many more may join the job
  i64 posts, helping;
} pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER};

static pthread_key_t arena_key; // frees a thread's arena when the thread ends
static __thread u64 arena_size;

static i64 now_ns(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000000000LL + time.tv_nsec;
}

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

static void fail(struct job *job, const struct program *program) {
  if (!__atomic_exchange_n(&job->failed, 1, __ATOMIC_RELAXED)) job->culprit = *program;
}

// Takes up to `most` programs and runs them. Returns how many it took.
static i64 run_some(struct job *job, struct program *program, i64 most) {
  i64 start = __atomic_fetch_add(&job->next, most, __ATOMIC_RELAXED);
  if (start >= job->total) return 0;
  i64 count = job->total - start < most ? job->total - start : most;
  i32 *id = program->id, *grid = program->grid;
  id[0] = start % grid[0], id[1] = start / grid[0] % grid[1], id[2] = start / grid[0] / grid[1];
  for (i64 i = 0; i < count; i++) {
    if (__atomic_load_n(&job->failed, __ATOMIC_RELAXED)) return 0;
    job->kernel->run(program);
    if (program->failure.kind) fail(job, program);
    if (++id[0] == grid[0] && (id[0] = 0, ++id[1] == grid[1])) id[1] = 0, id[2]++;
  }
  return count;
}

static i64 run_share(struct job *job, struct program *program) {
  i64 done = 0;
  for (;;) {
    i64 left = job->total - __atomic_load_n(&job->next, __ATOMIC_RELAXED);
    i64 count = left > 0 ? run_some(job, program, left / (job->threads * CHUNKS_PER_THREAD) + 1) : 0;
    if (!count) return done;
    done += count;
  }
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

// The lock is only ever held for a moment, and sleeping on it would cost more than a small launch.
static void lock_pool(void) {
  for (int i = 0; i < 1000; i++)
    if (!pthread_mutex_trylock(&pool.lock)) return;
  pthread_mutex_lock(&pool.lock);
}

static void *worker(void *unused) {
  for (i64 seen = 0;;) {
    spin(&pool.posts, seen, 0);
    lock_pool();
    while (pool.posts == seen || !pool.job || !pool.seats) {
      seen = pool.posts;
      pthread_cond_wait(&pool.posted, &pool.lock);
    }
    seen = pool.posts;
    struct job *job = pool.job;
    pool.seats--;
    __atomic_add_fetch(&pool.helping, 1, __ATOMIC_RELAXED);
    pthread_mutex_unlock(&pool.lock);

    struct program program = job->first;
    if ((program.arena = arena_of_thread(job->kernel->arena_size))) run_share(job, &program);

    lock_pool();
    if (!__atomic_sub_fetch(&pool.helping, 1, __ATOMIC_RELEASE)) pthread_cond_signal(&pool.drained);
    pthread_mutex_unlock(&pool.lock);
  }
  return unused;
}

// If the system refuses a thread, we go on with those that we have. Signals are left to Python's threads.
static void hire(i64 count) {
  sigset_t all, before;
  sigfillset(&all);
  sigdelset(&all, SIGSEGV), sigdelset(&all, SIGBUS), sigdelset(&all, SIGILL), sigdelset(&all, SIGFPE);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (pthread_t thread; pool.workers < count && !pthread_create(&thread, NULL, worker, NULL); pool.workers++) {
    pthread_setname_np(thread, "knobs-cpu");
    pthread_detach(thread);
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static int call_helpers(struct job *job) {
  if (__atomic_exchange_n(&pool.taken, 1, __ATOMIC_ACQUIRE)) return 0;
  if (pool.workers < job->threads - 1) hire(job->threads - 1);
  lock_pool();
  pool.job = job, pool.seats = job->threads - 1;
  __atomic_add_fetch(&pool.posts, 1, __ATOMIC_RELEASE);
  pthread_mutex_unlock(&pool.lock);
  pthread_cond_broadcast(&pool.posted);
  return 1;
}

// Only helpers that have begun are waited for.
static void dismiss_helpers(void) {
  lock_pool();
  pool.job = NULL;
  pthread_mutex_unlock(&pool.lock);
  spin(&pool.helping, 0, 1);
  lock_pool();
  while (pool.helping) pthread_cond_wait(&pool.drained, &pool.lock);
  pthread_mutex_unlock(&pool.lock);
  __atomic_store_n(&pool.taken, 0, __ATOMIC_RELEASE);
}

// Runs the whole grid. `program_ns` is how long a program took the last time, and is brought up to date.
static void run_job(struct job *job, f64 *program_ns) {
  struct program program = job->first;
  if (!(program.arena = arena_of_thread(job->kernel->arena_size))) {
    program.failure = (struct failure){OUT_OF_MEMORY, ""};
    fail(job, &program);
    return;
  }
  if (job->threads > job->total) job->threads = job->total;
  if (job->threads == 1) {
    run_some(job, &program, job->total);
    return;
  }
  i64 done = 0, start = now_ns();
  for (i64 count = 1; count && done < job->total; done += count) {
    if (done) *program_ns = (f64)(now_ns() - start) / done;
    if (*program_ns * (job->total - done) > WORTH_HELP_NS && call_helpers(job)) {
      done = run_share(job, &program) + done;
      if (done) *program_ns = (f64)(now_ns() - start) / done;
      dismiss_helpers();
      return;
    }
    count = run_some(job, &program, 1 + 7 * done);
  }
}

// A child has none of its parent's threads.
static void forget_workers(void) {
  pool = (__typeof__(pool)){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER};
}

static int set_up_pool(void) {
  return pthread_key_create(&arena_key, free) || pthread_atfork(NULL, NULL, forget_workers);
}

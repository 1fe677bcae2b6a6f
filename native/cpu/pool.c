// Work stealing: each thread gets its own slice of a job, then steals from the far ends of the others'. So a thread
// reads weights in one long stream, and no cache line is contended however many threads there are.
//
// There is no barrier: a job ends when its units are done, whoever did them. A descheduled thread delays nobody unless
// it is in the middle of a range, which keeps the pool usable on an oversubscribed machine.
#include "pool.h"
#include "simd.h"
#include "system.h"

#include <pthread.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

enum {
    SPINS_PER_YIELD = 128,
    SPIN_MICROSECONDS = 2000, // before a thread sleeps; longer than the pause between two tokens
    OWNER_DIVISOR = 4,        // A range is this fraction of what is left of a slice,
    HELPER_DIVISOR = 3,       // or this of another thread's.
};

typedef struct {
    int begin, end;
} range;

typedef struct {
    // The units that nobody has claimed. One word, so that a claim made on a stale reading either fails or is just as
    // right for the new job.
    alignas(CACHE_LINE) _Atomic uint64_t slice;
    mx_pool *pool;
    pthread_t handle;
} member;

struct mx_pool {
    // Read only while holding a claim, which keeps the job from ending.
    alignas(CACHE_LINE) mx_work *work;
    const void *job;
    // A stale read of `grain` or `slices` does no harm.
    atomic_int grain, slices;

    alignas(CACHE_LINE) atomic_int unfinished;

    alignas(CACHE_LINE) atomic_int sleepers;
    atomic_bool closing;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    int threads, started;
    member members[]; // the caller first
};

INLINE uint64_t packed(range units) { return (uint64_t)units.end << 32 | (uint32_t)units.begin; }
INLINE range unpacked(uint64_t word) { return (range){(int)(uint32_t)word, (int)(word >> 32)}; }
INLINE int length(range units) { return units.end - units.begin; }

INLINE void relax(unsigned spins) {
    if (spins % SPINS_PER_YIELD == 0)
        sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

// Claims a range from the front of the thread's own slice or the back of another's. It is empty if none is left.
static range claim(mx_pool *pool, member *from, bool is_own) {
    uint64_t word = atomic_load(&from->slice);
    for (range left; length(left = unpacked(word));) {
        int grain = atomic_load_explicit(&pool->grain, memory_order_relaxed);
        int grains = length(left) / grain / (is_own ? OWNER_DIVISOR : HELPER_DIVISOR);
        int share = min_int(length(left), max_int(grains, 1) * grain);
        int cut = is_own ? left.begin + share : left.end - share;
        range front = {left.begin, cut}, back = {cut, left.end};
        if (atomic_compare_exchange_weak(&from->slice, &word, packed(is_own ? back : front)))
            return is_own ? front : back;
    }
    return (range){0};
}

static void work_while_offered(mx_pool *pool, int thread) {
    int slices = max_int(thread + 1, atomic_load_explicit(&pool->slices, memory_order_relaxed));
    for (int i = 0; i < slices; i++) {
        int done = 0;
        for (range units; length(units = claim(pool, &pool->members[(thread + i) % slices], i == 0));) {
            pool->work(pool->job, units.begin, units.end, thread);
            done += length(units);
        }
        if (done)
            atomic_fetch_sub(&pool->unfinished, done);
    }
}

static bool is_idle(member *self) {
    return !length(unpacked(atomic_load(&self->slice))) && !atomic_load(&self->pool->closing);
}

static int64_t microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static void wait_for_offer(member *self) {
    mx_pool *pool = self->pool;
    int64_t since = microseconds();
    for (unsigned spins = 1; is_idle(self); spins++) {
        if (spins % SPINS_PER_YIELD || microseconds() - since < SPIN_MICROSECONDS) {
            relax(spins);
            continue;
        }
        pthread_mutex_lock(&pool->lock);
        atomic_fetch_add(&pool->sleepers, 1);
        if (is_idle(self)) // Once woken, go back to spinning even if the job is gone: the next one is near.
            pthread_cond_wait(&pool->wake, &pool->lock);
        atomic_fetch_sub(&pool->sleepers, 1);
        pthread_mutex_unlock(&pool->lock);
        since = microseconds();
    }
}

static void wake_sleepers(mx_pool *pool) {
    atomic_thread_fence(memory_order_seq_cst); // Either a sleeper is counted by now, or it will see what was stored.
    if (!atomic_load(&pool->sleepers))
        return;
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
}

static void *serve(void *argument) {
    member *self = argument;
    for (wait_for_offer(self); !atomic_load(&self->pool->closing); wait_for_offer(self))
        work_while_offered(self->pool, (int)(self - self->pool->members));
    return NULL;
}

void mx_pool_run(mx_pool *pool, mx_work *work, const void *job, int units, int grain) {
    int grains = divide_up(units, grain), slices = min_int(pool->threads, grains);
    if (slices <= 1) {
        work(job, 0, units, 0);
        return;
    }
    pool->work = work;
    pool->job = job;
    atomic_store_explicit(&pool->grain, grain, memory_order_relaxed);
    atomic_store_explicit(&pool->slices, slices, memory_order_relaxed);
    atomic_store_explicit(&pool->unfinished, units, memory_order_relaxed);
    for (int i = 0, begin = 0, end; i < slices; i++, begin = end) {
        end = min_int(units, (int)((int64_t)grains * (i + 1) / slices) * grain);
        atomic_store_explicit(&pool->members[i].slice, packed((range){begin, end}), memory_order_release);
    }
    wake_sleepers(pool);
    work_while_offered(pool, 0);
    for (unsigned spins = 1; atomic_load(&pool->unfinished); spins++)
        relax(spins);
}

mx_pool *mx_pool_open(int threads) {
    size_t bytes = sizeof(mx_pool) + threads * sizeof(member);
    mx_pool *pool = mx_allocate_aligned(bytes);
    if (!pool)
        return NULL;
    memset(pool, 0, bytes);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    pool->threads = threads;
    for (pool->started = 1; pool->started < threads; pool->started++) {
        member *next = &pool->members[pool->started];
        next->pool = pool;
        if (pthread_create(&next->handle, NULL, serve, next)) {
            mx_pool_close(pool);
            return NULL;
        }
    }
    return pool;
}

void mx_pool_close(mx_pool *pool) {
    atomic_store(&pool->closing, true);
    wake_sleepers(pool);
    for (int i = 1; i < pool->started; i++)
        pthread_join(pool->members[i].handle, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->lock);
    mx_free_aligned(pool);
}

// Work stealing: each thread gets its own slice of a job, then steals from the far ends of the others'. So a thread
// reads weights in one long stream, and no cache line is contended however many threads there are.
//
// There is no barrier: a job ends when its units are done, whoever did them. A descheduled thread delays nobody unless
// it is in the middle of a range, which keeps the pool usable on an oversubscribed machine.
#include "pool.h"
#include "simd.h"
#include "system.h"

#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>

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
    mx_thread *handle;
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
    mx_monitor *bed;
    int threads, started;
    member members[]; // the caller first
};

INLINE uint64_t packed(range units) { return (uint64_t)units.end << 32 | (uint32_t)units.begin; }
INLINE range unpacked(uint64_t word) { return (range){(int)(uint32_t)word, (int)(word >> 32)}; }
INLINE int length(range units) { return units.end - units.begin; }

INLINE void relax(unsigned spins) {
    if (spins % SPINS_PER_YIELD == 0)
        mx_yield();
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

static void wait_for_offer(member *self) {
    mx_pool *pool = self->pool;
    double since = mx_seconds();
    for (unsigned spins = 1; is_idle(self); spins++) {
        if (spins % SPINS_PER_YIELD || mx_seconds() - since < SPIN_MICROSECONDS * 1e-6) {
            relax(spins);
            continue;
        }
        mx_lock(pool->bed);
        atomic_fetch_add(&pool->sleepers, 1);
        if (is_idle(self)) // Once woken, go back to spinning even if the job is gone: the next one is near.
            mx_wait(pool->bed, 0);
        atomic_fetch_sub(&pool->sleepers, 1);
        mx_unlock(pool->bed);
        since = mx_seconds();
    }
}

static void wake_sleepers(mx_pool *pool) {
    atomic_thread_fence(memory_order_seq_cst); // Either a sleeper is counted by now, or it will see what was stored.
    if (!atomic_load(&pool->sleepers))
        return;
    mx_lock(pool->bed);
    mx_wake_all(pool->bed, 0);
    mx_unlock(pool->bed);
}

static void serve(void *argument) {
    member *self = argument;
    for (wait_for_offer(self); !atomic_load(&self->pool->closing); wait_for_offer(self))
        work_while_offered(self->pool, (int)(self - self->pool->members));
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
    if (!(pool->bed = mx_monitor_open())) {
        mx_free_aligned(pool);
        return NULL;
    }
    pool->threads = threads;
    for (pool->started = 1; pool->started < threads; pool->started++) {
        member *next = &pool->members[pool->started];
        next->pool = pool;
        if (!(next->handle = mx_start_thread(serve, next, (double)pool->started / threads))) {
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
        mx_join_thread(pool->members[i].handle);
    mx_monitor_close(pool->bed);
    mx_free_aligned(pool);
}

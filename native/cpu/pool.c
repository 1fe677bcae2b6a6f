// There is no barrier: a job ends when its units are done, whoever did them. A thread that the system has put aside
// holds up nobody unless it is in the middle of a range, which keeps the pool usable on an oversubscribed machine.
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum {
    CACHE_LINE = 64,
    SPINS_PER_YIELD = 128,
    YIELDS_BEFORE_SLEEP = 400, // a millisecond or two, which outlasts the pause between two tokens
    RANGES_PER_THREAD = 2,     // a range is 1 / (this x threads) of what is left
};

typedef struct {
    mx_pool *pool;
    int index;
    pthread_t handle;
} worker;

struct mx_pool {
    // The job's grain above the number of units that nobody has claimed. One word, so that a claim made on a stale
    // reading either fails or is just as right for the new job.
    alignas(CACHE_LINE) _Atomic uint64_t offer;
    // Read only while holding a claim, which keeps the job from ending.
    mx_work *work;
    const void *job;
    int units;

    alignas(CACHE_LINE) atomic_int unfinished;

    alignas(CACHE_LINE) atomic_int sleepers;
    atomic_bool closing;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    int threads, started;
    worker workers[];
};

static inline int unclaimed(uint64_t offer) { return (int)(uint32_t)offer; }

static inline void relax(unsigned spins) {
    if (spins % SPINS_PER_YIELD == 0)
        sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void work_while_offered(mx_pool *pool, int thread) {
    uint64_t offer = atomic_load(&pool->offer);
    while (unclaimed(offer)) {
        int left = unclaimed(offer), grain = (int)(offer >> 32);
        int share = left / (RANGES_PER_THREAD * pool->threads);
        share = share > grain ? share : grain < left ? grain : left;
        if (!atomic_compare_exchange_weak(&pool->offer, &offer, offer - share))
            continue;
        int begin = pool->units - left;
        pool->work(pool->job, begin, begin + share, thread);
        atomic_fetch_sub(&pool->unfinished, share);
        offer = atomic_load(&pool->offer);
    }
}

static bool is_idle(mx_pool *pool) { return !unclaimed(atomic_load(&pool->offer)) && !atomic_load(&pool->closing); }

static void wait_for_offer(mx_pool *pool) {
    for (unsigned spins = 1; spins <= SPINS_PER_YIELD * YIELDS_BEFORE_SLEEP; spins++) {
        if (!is_idle(pool))
            return;
        relax(spins);
    }
    pthread_mutex_lock(&pool->lock);
    atomic_fetch_add(&pool->sleepers, 1);
    if (is_idle(pool)) // Once woken, go back to spinning even if the job is gone: the next one is near.
        pthread_cond_wait(&pool->wake, &pool->lock);
    atomic_fetch_sub(&pool->sleepers, 1);
    pthread_mutex_unlock(&pool->lock);
}

static void wake_sleepers(mx_pool *pool) {
    if (!atomic_load(&pool->sleepers))
        return;
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
}

static void *serve(void *argument) {
    const worker *self = argument;
    while (!atomic_load(&self->pool->closing)) {
        work_while_offered(self->pool, self->index);
        wait_for_offer(self->pool);
    }
    return NULL;
}

void mx_pool_run(mx_pool *pool, mx_work *work, const void *job, int units, int grain) {
    if (pool->threads == 1 || units <= grain) {
        work(job, 0, units, 0);
        return;
    }
    pool->work = work;
    pool->job = job;
    pool->units = units;
    atomic_store(&pool->unfinished, units);
    atomic_store(&pool->offer, (uint64_t)grain << 32 | (uint32_t)units);
    wake_sleepers(pool);
    work_while_offered(pool, 0);
    for (unsigned spins = 1; atomic_load(&pool->unfinished); spins++)
        relax(spins);
}

mx_pool *mx_pool_open(int threads) {
    void *memory;
    size_t bytes = sizeof(mx_pool) + threads * sizeof(worker);
    if (posix_memalign(&memory, CACHE_LINE, bytes))
        return NULL;
    mx_pool *pool = memset(memory, 0, bytes);
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    pool->threads = threads;
    for (; pool->started < threads - 1; pool->started++) {
        worker *next = &pool->workers[pool->started];
        *next = (worker){.pool = pool, .index = pool->started + 1};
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
    for (int i = 0; i < pool->started; i++)
        pthread_join(pool->workers[i].handle, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}

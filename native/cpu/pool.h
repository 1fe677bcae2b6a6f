// A persistent pool of threads that divide ranges of work among them.
#pragma once

typedef struct mx_pool mx_pool;

// Does the units [begin, end). `thread` is below the pool's size, and no two calls hold the same one at once.
typedef void mx_work(const void *job, int begin, int end, int thread);

// The caller counts as thread 0. NULL on failure.
mx_pool *mx_pool_open(int threads);
void mx_pool_close(mx_pool *pool);

// Returns when all `units` are done. They are handed out in multiples of `grain`, to no more threads than there are
// grains: a small op leaves the other threads alone.
void mx_pool_run(mx_pool *pool, mx_work *work, const void *job, int units, int grain);

// The I/O threads (`mx_io_threads`) that read experts into slots. Only the thread that opened them may call these
// functions.
#pragma once
#include "cpu/engine.h"
#include "store.h"

#include <stdatomic.h>

// A request to read one expert into memory.
typedef struct mx_load {
    const mx_layer *layer;
    int expert;
    uint8_t *memory;
    int begun; // the number of matrices whose read has begun
    atomic_int unfinished;
    struct mx_load *next;
} mx_load;

typedef struct mx_io_threads mx_io_threads;

mx_io_threads *mx_io_open(int count);
void mx_io_close(mx_io_threads *io);

// Loads are begun in the order of these calls.
void mx_start_load(mx_io_threads *io, mx_load *load);
// Cancels a queued load. Returns false if its read has already begun.
bool mx_cancel_load(mx_io_threads *io, mx_load *load);
static inline bool mx_is_loaded(mx_load *load) { return !atomic_load(&load->unfinished); }
// The address of one of the expert's matrices, once it is loaded.
const uint8_t *mx_loaded_matrix(const mx_load *load, int matrix);

// mx_finished_loads counts finished loads. mx_wait_for_load waits for more, and returns false if a read has failed.
int64_t mx_finished_loads(mx_io_threads *io);
bool mx_wait_for_load(mx_io_threads *io, int64_t finished);

mx_fault mx_io_fault(mx_io_threads *io);
// Fills in the I/O threads' statistics: `bytes_read` and `reading_seconds`.
void mx_count_reads(mx_io_threads *io, mx_counters *counters);

// The threads that read experts into slots. All functions are for the one thread that opened them.
#pragma once
#include "cpu/engine.h"
#include "store.h"

#include <stdatomic.h>

// An expert on its way into memory.
typedef struct mx_load {
    const mx_layer *layer;
    int expert;
    uint8_t *memory;
    int begun; // matrices
    atomic_int unfinished;
    struct mx_load *next;
} mx_load;

typedef struct mx_lanes mx_lanes;

mx_lanes *mx_lanes_open(int count);
void mx_lanes_close(mx_lanes *lanes);

// Loads are begun in the order of these calls.
void mx_start_load(mx_lanes *lanes, mx_load *load);
// False if it has begun.
bool mx_cancel_load(mx_lanes *lanes, mx_load *load);
static inline bool mx_is_loaded(mx_load *load) { return !atomic_load(&load->unfinished); }
// Where a matrix lies once it is.
const uint8_t *mx_loaded_matrix(const mx_load *load, int matrix);

// How many loads have been finished, and a wait until there are more. That returns false if a read has failed.
int64_t mx_finished_loads(mx_lanes *lanes);
bool mx_wait_for_load(mx_lanes *lanes, int64_t finished);

mx_fault mx_lanes_fault(mx_lanes *lanes);
// Fills in what only the lanes know.
void mx_count_reads(mx_lanes *lanes, mx_tally *tally);

double mx_seconds(void);

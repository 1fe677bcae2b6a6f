// The expert cache's interface to Python. The engine sees only the `mx_store` that is the cache's first member.
// The caller owns the files, the memory and the arrays, and keeps them while the cache is open.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#pragma GCC visibility push(default)

// Reads start and end on such a boundary, in the file and in memory, as direct I/O requires.
enum { MX_SECTOR = 4096, MX_ENDS_EARLY = -1 };

// Where one matrix (gate, up or down) of all the experts lies in a file, one expert after another.
typedef struct {
    int file;
    bool is_direct;
    int64_t offset;
    size_t bytes; // per expert
} mx_extent;

typedef struct {
    mx_extent matrices[3]; // gate, up, down
    int pool;
} mx_layer;

// The slots for experts of one size.
typedef struct {
    uint8_t *memory; // aligned to a sector
    int slots;
} mx_slot_pool;

// Statistics. `hits`, `misses` and `dropped` count each expert once for each batch and layer that chose it.
typedef struct {
    int64_t hits, misses, dropped;
    int64_t bytes_read;
    double stall_seconds;   // waiting for reads
    double reading_seconds; // with a read under way
    double expert_seconds;  // computing experts
} mx_counters;

typedef struct {
    int error; // 0, an errno or MX_ENDS_EARLY
    int file;
    int64_t offset;
} mx_fault;

typedef struct mx_cache mx_cache;

size_t mx_slot_bytes(const mx_layer *layer);

// NULL if memory or threads cannot be had. With `overlap`, experts are handed out while others are still being read.
mx_cache *mx_cache_open(const mx_layer *layers, int layer_count, int experts, const mx_slot_pool *pools, int pool_count,
                        int io_threads, bool overlap);
// Waits only for the reads that have begun.
void mx_cache_close(mx_cache *cache);

// Forgets every expert, and how often it was chosen.
void mx_cache_clear(mx_cache *cache);

mx_counters mx_cache_counters(mx_cache *cache);
// After a fault, the cache hands out nothing more.
mx_fault mx_cache_fault(mx_cache *cache);

#pragma GCC visibility pop

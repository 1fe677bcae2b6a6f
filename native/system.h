// All that the C code needs from the operating system.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Aligned to a cache line, or NULL.
void *mx_allocate_aligned(size_t bytes);
void mx_free_aligned(void *memory);
// Asks for the pages of a mapped file. Without this they come one by one, as they are read.
void mx_fetch_pages(const void *bytes, size_t size);

// From a clock that is never set back.
double mx_seconds(void);
void mx_yield(void);

typedef struct mx_thread mx_thread;
// `place` is from 0 to below 1. Threads with evenly spaced places fill all of Windows' processor groups evenly, and 0
// is in the caller's. NULL on failure.
mx_thread *mx_start_thread(void (*run)(void *), void *argument, double place);
void mx_join_thread(mx_thread *thread);

// A mutex with two condition variables, numbered 0 and 1. A wait may end without a wake.
typedef struct mx_monitor mx_monitor;
mx_monitor *mx_monitor_open(void);
void mx_monitor_close(mx_monitor *monitor);
void mx_lock(mx_monitor *monitor);
void mx_unlock(mx_monitor *monitor);
void mx_wait(mx_monitor *monitor, int condition);
void mx_wake_one(mx_monitor *monitor, int condition);
void mx_wake_all(mx_monitor *monitor, int condition);

// Returns the number of bytes, which is 0 at the end of the file, or minus an errno. Threads may share the file.
int64_t mx_read_at(int file, void *to, size_t size, int64_t offset);
// Drops part of a file from the system's cache, where that can be asked for.
void mx_evict(int file, int64_t offset, size_t size);

// What a CPU's own instructions cannot tell.
typedef enum { MX_SYSTEM_DOTPROD, MX_SYSTEM_I8MM, MX_SYSTEM_LAZY_AVX512 } mx_system_feature;
bool mx_system_has(mx_system_feature feature);

#include "system.h"
#include "engine.h"
#include "simd.h"

#include <stdlib.h>

#if defined(_WIN32)
#include <malloc.h>
#include <windows.h>

void *mx_allocate_aligned(size_t bytes) { return _aligned_malloc(bytes, CACHE_LINE); }
void mx_free_aligned(void *memory) { _aligned_free(memory); }

void mx_map_in(const uint8_t *bytes, size_t size) {
    PrefetchVirtualMemory(GetCurrentProcess(), 1, &(WIN32_MEMORY_RANGE_ENTRY){(void *)bytes, size}, 0);
}
#else
#include <sys/mman.h>
#include <unistd.h>

void *mx_allocate_aligned(size_t bytes) {
    void *memory;
    return posix_memalign(&memory, CACHE_LINE, bytes) ? NULL : memory;
}

void mx_free_aligned(void *memory) { free(memory); }

void mx_map_in(const uint8_t *bytes, size_t size) {
    size_t lead = (uintptr_t)bytes % (uintptr_t)sysconf(_SC_PAGESIZE);
    void *page = (void *)((uintptr_t)bytes - lead);
#if defined(__linux__)
    enum { POPULATE_READ = 22 }; // Linux 5.14, which is newer than the headers
    if (!madvise(page, lead + size, POPULATE_READ))
        return;
#endif
    madvise(page, lead + size, MADV_WILLNEED); // Only advice: without it the pages come when they are read.
}
#endif

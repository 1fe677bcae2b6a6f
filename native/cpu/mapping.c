#include "engine.h"

#include <sys/mman.h>
#include <unistd.h>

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

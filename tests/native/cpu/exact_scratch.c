// engine.c, with the address sanitizer told where each scratch area ends. Blocks are reused and have slack, which would
// hide an overrun. The other sources are compiled with the two names below pointing here.
#undef mx_scratch_alloc
#undef mx_scratch_per_thread
#include "cpu/engine.c"

#include <malloc.h>

void __asan_poison_memory_region(const volatile void *start, size_t size);
void __asan_unpoison_memory_region(const volatile void *start, size_t size);

static void allow_only(uint8_t *block, size_t bytes, size_t stride, int count) {
    __asan_poison_memory_region(block, malloc_usable_size(block));
    for (int i = 0; i < count; i++)
        __asan_unpoison_memory_region(block + i * stride, bytes);
}

void *mx_scratch_alloc_exactly(mx_engine *engine, size_t bytes) {
    void *block = mx_scratch_alloc(engine, bytes);
    if (block)
        allow_only(block, bytes, 0, 1);
    return block;
}

mx_private mx_scratch_per_thread_exactly(mx_engine *engine, size_t bytes) {
    mx_private room = mx_scratch_per_thread(engine, bytes);
    if (room.base)
        allow_only(room.base, bytes, room.stride, mx_threads(engine));
    return room;
}

// Without optimization, table.c keeps a call that is never made, to what only some targets have.
__attribute__((weak)) void mx_quad_decode(void) { __builtin_trap(); }

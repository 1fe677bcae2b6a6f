// What differs between operating systems.
#pragma once
#include <stddef.h>

// Aligned to a cache line, or NULL.
void *mx_allocate_aligned(size_t bytes);
void mx_free_aligned(void *memory);

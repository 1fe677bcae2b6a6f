// Runs a kernel compiled for the host, with a fiber for each thread. cffi reads this file too.
#pragma once
#pragma GCC visibility push(default)

// Up to `at_once` blocks may wait for each other. Returns null, or what the kernel did wrong.
const char *emulate(void *kernel, const void *arguments, const unsigned *grid, int threads, int shared_bytes,
                    int at_once);

#pragma GCC visibility pop

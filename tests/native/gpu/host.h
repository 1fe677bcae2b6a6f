// primitives.h for the emulator.
#pragma once
#include "fibers.h"

#if RDNA
#include "host_amd.h"
#undef KERNEL
#else
#include "host_nvidia.h"
#endif

#define KERNEL(name, most_threads, blocks, Arguments)                                                                  \
    static void name##_body(const Arguments *args);                                                                    \
    __attribute__((visibility("default"))) void name(const Arguments *args) {                                          \
        if (running.threads > (most_threads))                                                                          \
            __builtin_trap();                                                                                          \
        name##_body(args);                                                                                             \
    }                                                                                                                  \
    __attribute__((visibility("default"))) const int name##_bytes = sizeof(Arguments);                                 \
    static void name##_body(const Arguments *args)

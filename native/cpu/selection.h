// Which storages and ops this library has. selection.py defines the two masks for a library that serves one model.
#pragma once
#include "engine.h"

#if !defined(MX_STORAGES)
#define MX_STORAGES (~0ull)
#define MX_OPS (~0ull)
#endif
#define MX_BIT(value) (1ull << (value))
_Static_assert(MX_IQ1_M_CPU < 64, "each storage has a bit");

// Code behind one of these is not compiled at all if it is false.
#define HAS_STORAGE(storage) ((MX_STORAGES) >> (storage) & 1)
#define HAS_OP(kind) ((MX_OPS) >> (kind) & 1)

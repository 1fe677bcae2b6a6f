// Weights of the format that FORMAT_* names, for products whose activations are of the type that ACTIVATIONS_* names.
#pragma once
#include "../primitives.h"

#if defined(FORMAT_MXFP6) || defined(FORMAT_NVFP4) || defined(FORMAT_MXFP8) || defined(FORMAT_MXFP4)
#define HAS_TILES 1
#elif defined(FORMAT_Q8_0) || defined(FORMAT_BF16) || defined(FORMAT_F16) || defined(FORMAT_F32)
#define HAS_TILES 0
#else
#error "the GPU kernels do not know this format"
#endif

// The strip that holds `row`.
INLINE const uint8_t *strip_start(Matrix matrix, int expert, int row, int columns);
#if !RDNA
// A warp starts to copy a tile into TILE_BYTES of shared memory.
INLINE void fetch_tile(uint8_t *shared, const uint8_t *strip, int tile, int rows, int columns);
#endif
#ifdef ACTIVATIONS_BF16
// A block writes one row's exact values times `factor`.
INLINE void read_row(float *out, Matrix matrix, int row, int columns, float factor);
#endif

#if IN_RECORDS
#include "packed.h"
#else
#include "widened.h"
#endif

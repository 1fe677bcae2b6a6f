// The kernels that read weights. Compiled once for each format and type of activations.
#ifdef FORMAT_F32 // which only tables have
#include "../weights/weights.h"
#elif IN_RECORDS
#include "multiply_records.h"
#else
#include "multiply_batch.h"
#include "multiply_few.h"
#endif
#if RDNA && !defined(ACTIVATIONS_FP8) && !defined(FORMAT_F32)
#include "multiply_one.h"
#endif

#ifdef ACTIVATIONS_BF16
// A block for each token.
KERNEL(embed, ROW_THREADS, 1, Embedding) {
    let_next_kernel_start();
    await_inputs();
    float *out = args->table.out + (size_t)block_index(X) * args->columns;
    read_row(out, args->table, args->tokens[block_index(X)], args->columns, args->table.scales[0] * args->scale);
}
#endif

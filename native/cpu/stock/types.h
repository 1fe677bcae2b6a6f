// llama.cpp's block types: K-quants, i-quants, and Q4_0 to Q5_1. The kernels see them all in one way. A weight is a
// small integer times a scale, plus a minimum in some types, and a run of 16 or 32 columns shares those two.
//
// A unit is one of the type's blocks from each of 16 rows. It is read as planes: plane i holds word i of each row's
// block, so that a row lies in each 32-bit lane. The cpu layout stores the planes. The ggml layout is transposed.
#pragma once
#include "cpu/tuned/integers.h"

// X(name, ...) for each type, in the order of `mx_storage`.
// clang-format off
#define EACH_STOCK_TYPE(X)                                                                                             \
    X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K) X(IQ4_NL) X(IQ4_XS)                        \
    X(IQ3_S) X(IQ3_XXS) X(IQ2_S) X(IQ2_XS) X(IQ2_XXS) X(IQ1_S) X(IQ1_M)
// clang-format on

#define STOCK_NAME(name) name,
typedef enum { EACH_STOCK_TYPE(STOCK_NAME) STOCK_TYPES } stock_type;

// The labels of a switch for all their storages.
#define STOCK_LABELS(name)                                                                                             \
    case MX_##name##_GGML:                                                                                             \
    case MX_##name##_CPU:
#define STOCK_CASES EACH_STOCK_TYPE(STOCK_LABELS)

#define HAS_TYPE(name) (HAS_STORAGE(MX_##name##_GGML) || HAS_STORAGE(MX_##name##_CPU))
#define HAS_STOCK_TYPES ((MX_STORAGES) >> MX_Q4_0_GGML != 0)

INLINE bool is_stock(mx_storage storage) { return storage >= MX_Q4_0_GGML; }
INLINE bool has_planes(mx_storage storage) { return storage >= MX_Q4_0_CPU; }
INLINE stock_type type_of(mx_storage storage) { return (storage - MX_Q4_0_GGML) % STOCK_TYPES; }
_Static_assert(MX_Q4_0_CPU - MX_Q4_0_GGML == STOCK_TYPES && MX_IQ1_M_CPU - MX_Q4_0_CPU == IQ1_M, "the orders agree");

typedef struct {
    int columns, bytes; // of a block. If 4 does not divide `bytes`, an F16 scale lies outside the words
    bool scale_is_first;
    int runs; // in 32 columns
    bool has_minimum;
    int largest;       // magnitude of the integers
    int zero;          // the stored code of the integer 0, for types without a table
    int entry_weights; // in an entry of the codebook, or 0
    int entries;
} stock_facts;

static const stock_facts STOCK[STOCK_TYPES] = {
    [Q4_0] = {32, 18, true, 1, false, 8, 8, 0, 0},        [Q4_1] = {32, 20, false, 1, true, 15, 0, 0, 0},
    [Q5_0] = {32, 22, true, 1, false, 16, 16, 0, 0},      [Q5_1] = {32, 24, false, 1, true, 31, 0, 0, 0},
    [Q2_K] = {256, 84, false, 2, true, 3, 0, 0, 0},       [Q3_K] = {256, 110, false, 2, false, 4, 4, 0, 0},
    [Q4_K] = {256, 144, false, 1, true, 15, 0, 0, 0},     [Q5_K] = {256, 176, false, 1, true, 31, 0, 0, 0},
    [Q6_K] = {256, 210, false, 2, false, 32, 32, 0, 0},   [IQ4_NL] = {32, 18, true, 1, false, 127, 0, 0, 0},
    [IQ4_XS] = {256, 136, false, 1, false, 127, 0, 0, 0}, [IQ3_S] = {256, 110, true, 1, false, 15, 0, 4, 512},
    [IQ3_XXS] = {256, 98, true, 1, false, 62, 0, 4, 256}, [IQ2_S] = {256, 82, true, 2, false, 43, 0, 8, 1024},
    [IQ2_XS] = {256, 74, true, 2, false, 43, 0, 8, 512},  [IQ2_XXS] = {256, 66, true, 1, false, 43, 0, 8, 256},
    [IQ1_S] = {256, 50, true, 1, false, 9, 0, 8, 2048},   [IQ1_M] = {256, 56, false, 2, false, 9, 0, 8, 2048},
};

INLINE bool is_iq4(stock_type type) { return type == IQ4_NL || type == IQ4_XS; }

// The column, out of 32, that byte `byte` of word `w` holds. A codebook's entries unpack across the words, and those
// of four weights backwards.
INLINE int stock_column(stock_type type, int w, int byte) {
    const int across = STOCK[type].entry_weights ? STOCK[type].entry_weights / 2 : 1;
    return (w / across * across * 4 + byte * across + w % across) ^ (across == 2 ? 3 : 0);
}

// Unpacks `count` columns from `first`. unpack.h's `mixes_runs` says what `is_prefill` changes.
void mx_unpack_stock(const mx_group *group, int first, int count, bool is_prefill, panel_block *panel);

// Decodes the same columns to panel[column][row].
void mx_decode_stock(const mx_group *group, int first, int count, float *panel);

// The loops around the kernels: preparing activations, and running any number of products as one job.
#pragma once
#include "kernels.h"
#include "ops.h"

// Rows of activations, and the forms that kernels have had them prepared in so far.
typedef struct {
    mx_buffer values;
    int count;
    bool is_prefill;
    int form_count;
    struct {
        mx_kernel kernel;
        mx_inputs inputs;
    } forms[MX_MAX_TARGETS];
} mx_source;

// A matrix, with its kernel and that kernel's inputs.
typedef struct {
    const mx_weight *weight;
    mx_kernel kernel;
    mx_inputs inputs;
} mx_factor;

// out = (or +=) scale x activation(main + bias), or with a gate, scale x activation(gate + gate_bias) x (main + bias).
typedef struct {
    mx_factor main, gate; // the gate's weight may be NULL
    int expert;
    mx_buffer out;
    const float *bias, *gate_bias; // or NULL
    float scale;
    bool accumulate;
    mx_activation activation;
} mx_product;

static inline mx_source source_of(mx_buffer values, const mx_span *span) {
    return (mx_source){.values = rows_of(values, span), .count = span->count, .is_prefill = span->is_prefill};
}

// Chooses the weight's kernel, and prepares the source for it unless that has been done.
bool mx_bind(mx_engine *engine, mx_source *source, const mx_weight *weight, mx_factor *factor);

// Points each factor whose weight has an activation_dtype at a rounded copy of its inputs.
bool mx_round_inputs(mx_engine *engine, mx_product *products, int count);

bool mx_run_products(mx_engine *engine, mx_product *products, int count);

// A mixture of experts. A token's choices are sorted by expert into slots, so that each expert's weights are read once
// for all its tokens; the results are then summed in the token's own order, whatever else was in the batch.
#include "products.h"

#include <math.h>

typedef struct {
    int expert, slot;
    float share;
} choice;

typedef struct {
    const mx_experts *op;
    choice *choices;   // [token][top_k], the heaviest first
    mx_buffer results; // [slot]
} experts_job;

static void choose_experts(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const experts_job *job = argument;
    int top_k = job->op->top_k;
    for (int token = begin; token < end; token++) {
        const float *logits = buffer_row(job->op->router, token);
        choice *best = job->choices + (size_t)token * top_k;
        // An insertion sort, which gives distinct experts in range even if the logits are NaN.
        for (int expert = 0; expert < job->op->router.width; expert++) {
            int place = min_int(expert, top_k);
            for (; place > 0 && logits[expert] > logits[best[place - 1].expert]; place--) {
                if (place < top_k)
                    best[place] = best[place - 1];
            }
            if (place < top_k)
                best[place] = (choice){.expert = expert};
        }
        float total = 0;
        for (int i = 0; i < top_k; i++)
            total += best[i].share = expf(logits[best[i].expert] - logits[best[0].expert]);
        for (int i = 0; i < top_k; i++)
            best[i].share *= job->op->scale / total;
    }
}

// Expert e gets the slots [starts[e], starts[e + 1]). `starts` has room for experts + 2 numbers.
static void assign_slots(const experts_job *job, int slots, int *starts, int *slot_tokens) {
    int experts = job->op->router.width;
    memset(starts, 0, (experts + 2) * sizeof *starts);
    for (int i = 0; i < slots; i++)
        starts[job->choices[i].expert + 2]++;
    for (int expert = 0; expert < experts; expert++)
        starts[expert + 2] += starts[expert + 1];
    for (int i = 0; i < slots; i++) {
        job->choices[i].slot = starts[job->choices[i].expert + 1]++;
        slot_tokens[job->choices[i].slot] = i / job->op->top_k;
    }
}

static void narrow(mx_inputs *inputs, const int *slot_rows, int first, int count) {
    inputs->count = count;
    if (slot_rows)
        inputs->picks = slot_rows + first;
    else if (inputs->base)
        inputs->base += first * inputs->stride;
}

// Runs `whole` for every expert that has slots. `slot_rows` gives each slot's input, unless those are in slot order.
static bool run_by_expert(mx_engine *engine, const mx_product *whole, int experts, const int *starts,
                          const int *slot_rows) {
    mx_product *products = mx_borrow(engine, experts * sizeof *products);
    if (!products)
        return false;
    int count = 0;
    for (int expert = 0; expert < experts; expert++) {
        int first = starts[expert], slots = starts[expert + 1] - first;
        if (!slots)
            continue;
        mx_product *product = &products[count++];
        *product = *whole;
        product->expert = expert;
        product->out.rows = buffer_row(whole->out, first);
        narrow(&product->main.inputs, slot_rows, first, slots);
        narrow(&product->gate.inputs, slot_rows, first, slots);
    }
    return mx_run_products(engine, products, count);
}

static void add_results(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const experts_job *job = argument;
    int top_k = job->op->top_k, width = job->results.width;
    for (int token = begin; token < end; token++) {
        float *restrict out = buffer_row(job->op->out, token);
        for (int k = 0; k < top_k; k++) {
            choice chosen = job->choices[(size_t)token * top_k + k];
            const float *restrict result = buffer_row(job->results, chosen.slot);
            for (int i = 0; i < width; i++)
                out[i] += chosen.share * result[i];
        }
    }
}

bool mx_run_experts(mx_engine *engine, const mx_experts *op, int count) {
    int experts = op->router.width, slots = count * op->top_k;
    int *starts = mx_borrow(engine, (experts + 2) * sizeof(int)), *slot_tokens = mx_borrow(engine, slots * sizeof(int));
    mx_buffer hidden = {mx_borrow(engine, sizeof(float) * slots * op->up.rows), op->up.rows};
    experts_job job = {
        .op = op,
        .choices = mx_borrow(engine, slots * sizeof(choice)),
        .results = {mx_borrow(engine, sizeof(float) * slots * op->out.width), op->out.width},
    };
    if (!starts || !slot_tokens || !hidden.rows || !job.choices || !job.results.rows)
        return false;
    mx_share(engine, choose_experts, &job, count, (size_t)experts * op->top_k * LANES);
    assign_slots(&job, slots, starts, slot_tokens);

    mx_source source = source_of(op->source, count, count), middle = source_of(hidden, slots, count);
    mx_product widen = {.out = hidden, .scale = 1}, shrink = {.out = job.results, .scale = 1};
    if (!mx_bind(engine, &source, &op->up, &widen.main) || !mx_bind(engine, &source, &op->gate, &widen.gate) ||
        !run_by_expert(engine, &widen, experts, starts, slot_tokens) ||
        !mx_bind(engine, &middle, &op->down, &shrink.main) || !run_by_expert(engine, &shrink, experts, starts, NULL))
        return false;
    mx_share(engine, add_results, &job, count, (size_t)op->top_k * op->out.width);
    return true;
}

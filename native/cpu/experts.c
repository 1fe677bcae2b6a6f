// A mixture of experts. Each expert's weights are read once for all its tokens. A wave is the experts now in memory.
// The results are summed in the token's own order, whatever else was in the batch and whichever expert came first.
#include "products.h"
#include "routing.h"

typedef struct {
    const mx_experts *op;
    const mx_span *span;
    mx_routing routing;
    int filled; // slots so far
    int *slot_tokens;
    mx_buffer hidden, results; // [slot]
    mx_product gate_up, *products;
    mx_weight *weights; // [product][2]
} experts_job;

static int slots_of(const experts_job *job, int expert) {
    return job->routing.starts[expert + 1] - job->routing.starts[expert];
}

// Points a factor at one expert's matrix, wherever that lies, and at some slots. `slot_rows` gives each slot's input,
// unless those are in slot order.
static void point_at_expert(mx_factor *factor, mx_weight *own, const uint8_t *body, const int *slot_rows, int first,
                            int count) {
    *own = *factor->weight;
    own->body = body;
    own->expert_bytes = 0;
    factor->weight = own;
    factor->inputs.count = count;
    if (slot_rows)
        factor->inputs.picks = slot_rows + first;
    else
        factor->inputs.base += first * factor->inputs.stride;
}

// Runs the product `whole` for each expert of a wave, with its matrix `main`, and its gate if `whole` has one.
static bool run_by_expert(mx_engine *engine, const experts_job *job, const mx_product *whole, int main,
                          const mx_held_expert *wave, int count, const int *slot_rows) {
    for (int i = 0, first = 0, slots; i < count; i++, first += slots) {
        mx_product *product = &job->products[i];
        slots = slots_of(job, wave[i].expert);
        *product = *whole;
        product->expert = wave[i].expert;
        product->out.rows = buffer_row(whole->out, first);
        size_t own_bias = (size_t)product->expert * whole->out.width;
        product->bias = whole->bias ? whole->bias + own_bias : NULL;
        product->gate_bias = whole->gate_bias ? whole->gate_bias + own_bias : NULL;
        point_at_expert(&product->main, &job->weights[2 * i], wave[i].bodies[main], slot_rows, first, slots);
        if (whole->gate.weight)
            point_at_expert(&product->gate, &job->weights[2 * i + 1], wave[i].bodies[MX_EXPERT_GATE], slot_rows, first,
                            slots);
    }
    return mx_run_products(engine, job->products, count);
}

// A wave's choices get the next slots, expert by expert.
static bool run_wave(mx_engine *engine, experts_job *job, const mx_held_expert *wave, int count) {
    int first = job->filled;
    for (int i = 0; i < count; i++) {
        const int *order = job->routing.order + job->routing.starts[wave[i].expert];
        for (int left = slots_of(job, wave[i].expert); left--; order++) {
            job->slot_tokens[job->filled - first] = *order / job->op->top_k;
            job->routing.choices[*order].slot = job->filled++;
        }
    }
    mx_source middle = {.values = job->hidden, .count = job->filled - first, .is_prefill = job->span->is_prefill};
    mx_product down = {
        .out = {buffer_row(job->results, first), job->results.width}, .bias = job->op->down_bias, .scale = 1};
    return run_by_expert(engine, job, &job->gate_up, MX_EXPERT_UP, wave, count, job->slot_tokens) &&
           mx_bind(engine, &middle, &job->op->down, &down.main) &&
           run_by_expert(engine, job, &down, MX_EXPERT_DOWN, wave, count, NULL);
}

// Without a store, all chosen experts are one wave.
static int resident_wave(const experts_job *job, mx_held_expert *wave) {
    const mx_weight *weights[] = {&job->op->gate, &job->op->up, &job->op->down};
    int count = 0;
    for (int expert = 0; !job->filled && expert < job->op->router.width; expert++) {
        if (!slots_of(job, expert))
            continue;
        wave[count].expert = expert;
        for (int i = 0; i < MX_EXPERT_MATRICES; i++)
            wave[count].bodies[i] = !weights[i]->rows ? NULL : weights[i]->body + expert * weights[i]->expert_bytes;
        count++;
    }
    return count;
}

static void add_results(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const experts_job *job = argument;
    int top_k = job->op->top_k, width = job->results.width;
    for (int token = begin; token < end; token++) {
        float *restrict out = buffer_row(job->op->out, job->span->first + token);
        if (!job->op->accumulate)
            memset(out, 0, width * sizeof *out);
        for (int k = 0; k < top_k; k++) {
            mx_choice chosen = job->routing.choices[(size_t)token * top_k + k];
            const float *restrict result = buffer_row(job->results, chosen.slot);
            for (int i = 0; chosen.expert != MX_DROPPED && i < width; i++)
                out[i] += chosen.share * result[i];
        }
    }
}

bool mx_run_experts(mx_engine *engine, const mx_op *any, const mx_span *span) {
    const mx_experts *op = &any->experts;
    int count = span->count, experts = op->router.width, slots = count * op->top_k;
    experts_job job = {
        .op = op,
        .span = span,
        .slot_tokens = mx_scratch_alloc(engine, slots * sizeof(int)),
        .hidden = {mx_scratch_alloc(engine, sizeof(float) * slots * op->up.rows), op->up.rows},
        .results = {mx_scratch_alloc(engine, sizeof(float) * slots * op->out.width), op->out.width},
        .products = mx_scratch_alloc(engine, experts * sizeof(mx_product)),
        .weights = mx_scratch_alloc(engine, 2 * experts * sizeof(mx_weight)),
    };
    mx_held_expert *wave = mx_scratch_alloc(engine, experts * sizeof *wave);
    mx_source source = source_of(op->source, span);
    job.gate_up = (mx_product){
        .out = job.hidden, .bias = op->up_bias, .gate_bias = op->gate_bias, .scale = 1, .activation = op->activation};
    if (!job.slot_tokens || !job.hidden.rows || !job.results.rows || !job.products || !job.weights || !wave ||
        !mx_assign(engine, op, span, &job.routing) || !mx_bind(engine, &source, &op->up, &job.gate_up.main) ||
        (op->gate.rows && !mx_bind(engine, &source, &op->gate, &job.gate_up.gate)))
        return false;
    for (int held, mark = mx_scratch_mark(engine);
         (held = op->store ? op->store->next(op->store, wave) : resident_wave(&job, wave));) {
        if (held < 0 || !run_wave(engine, &job, wave, held))
            return false;
        mx_scratch_release(engine, mark);
    }
    mx_share(engine, add_results, &job, count, (size_t)op->top_k * op->out.width);
    return true;
}

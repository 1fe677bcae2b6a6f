#include "routing.h"
#include "simd.h"

#include <math.h>

typedef struct {
    const mx_experts *op;
    mx_buffer router;
    mx_choice *choices;
} routing_job;

// An insertion sort, which gives distinct experts in range even if the logits are NaN.
static void find_best(const float *logits, int experts, int top_k, mx_choice *best) {
    for (int expert = 0; expert < experts; expert++) {
        int place = min_int(expert, top_k);
        for (; place > 0 && logits[expert] > logits[best[place - 1].expert]; place--) {
            if (place < top_k)
                best[place] = best[place - 1];
        }
        if (place < top_k)
            best[place] = (mx_choice){.expert = expert};
    }
}

// Sets the scores of all but the best groups to minus infinity.
static void keep_best_groups(const mx_route *op, float *scores, mx_choice *best) {
    int size = op->source.width / op->groups;
    float totals[MX_MAX_EXPERTS / 2];
    bool is_used[MX_MAX_EXPERTS / 2] = {0};
    for (int group = 0; group < op->groups; group++) {
        const float *own = scores + group * size;
        find_best(own, size, 2, best);
        totals[group] = own[best[0].expert] + own[best[1].expert];
    }
    find_best(totals, op->groups, op->used_groups, best);
    for (int i = 0; i < op->used_groups; i++)
        is_used[best[i].expert] = true;
    for (int expert = 0; expert < op->source.width; expert++)
        scores[expert] = is_used[expert / size] ? scores[expert] : -INFINITY;
}

void mx_route_rows(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const mx_route *op = argument;
    mx_choice best[MX_MAX_EXPERTS];
    float scores[MX_MAX_EXPERTS];
    for (int row = begin, experts = op->source.width; row < end; row++) {
        const float *logits = buffer_row(op->source, row);
        float *out = buffer_row(op->out, row);
        for (int i = 0; i < experts; i += LANES)
            store(scores + i, sigmoid(load_some(logits + i, experts - i)) + load_some(op->bias + i, experts - i));
        if (op->groups > 1)
            keep_best_groups(op, scores, best);
        find_best(scores, experts, op->top_k, best);
        for (int i = 0; i < experts; i++)
            out[i] = -INFINITY;
        for (int i = 0; i < op->top_k; i++)
            out[best[i].expert] = -softplus(-logits[best[i].expert]);
    }
}

static void choose_experts(const void *argument, int begin, int end, int thread) {
    (void)thread;
    const routing_job *job = argument;
    int top_k = job->op->top_k;
    for (int token = begin; token < end; token++) {
        const float *logits = buffer_row(job->router, token);
        mx_choice *best = job->choices + (size_t)token * top_k;
        find_best(logits, job->op->router.width, top_k, best);
        float total = 0;
        for (int i = 0; i < top_k; i++)
            total += best[i].share = exp(logits[best[i].expert] - logits[best[0].expert]);
        for (int i = 0; i < top_k; i++) {
            best[i].share *= job->op->scale / total;
            if (logits[best[i].expert] == -INFINITY)
                best[i].expert = MX_DROPPED;
        }
    }
}

// Drops a single token's low-weight experts that are not cached. Marks each in `requests`, and returns how many.
static int drop_cold(const mx_experts *op, float below, mx_choice *choices, mx_expert_request *requests) {
    int dropped = 0;
    float kept = choices[0].share;
    for (mx_choice *choice = choices + 1; choice < choices + op->top_k && choice->expert != MX_DROPPED; choice++) {
        if (choice->share / op->scale < below / op->top_k && !op->store->holds(op->store, op->layer, choice->expert)) {
            requests[dropped++] = (mx_expert_request){choice->expert, 1, true};
            choice->expert = MX_DROPPED;
        } else {
            kept += choice->share;
        }
    }
    for (int i = 0; dropped && i < op->top_k; i++)
        choices[i].share *= op->scale / kept;
    return dropped;
}

// `starts` has room for experts + 2 numbers.
static void sort_by_expert(const mx_routing *routing, int experts, int choices) {
    int *starts = routing->starts;
    memset(starts, 0, (experts + 2) * sizeof *starts);
    for (int i = 0; i < choices; i++)
        starts[routing->choices[i].expert + 2] += routing->choices[i].expert != MX_DROPPED;
    for (int expert = 0; expert < experts; expert++)
        starts[expert + 2] += starts[expert + 1];
    for (int i = 0; i < choices; i++) {
        if (routing->choices[i].expert != MX_DROPPED)
            routing->order[starts[routing->choices[i].expert + 1]++] = i;
    }
}

static bool prefetch_experts(mx_engine *engine, const mx_experts *op, int row) {
    mx_choice *best = mx_scratch_alloc(engine, op->prefetch_count * sizeof *best);
    int *experts = mx_scratch_alloc(engine, op->prefetch_count * sizeof *experts);
    if (!best || !experts)
        return false;
    find_best(buffer_row(op->next_router, row), op->next_router.width, op->prefetch_count, best);
    int count = 0;
    for (; count < op->prefetch_count && buffer_row(op->next_router, row)[best[count].expert] != -INFINITY; count++)
        experts[count] = best[count].expert;
    op->store->prefetch_experts(op->store, experts, count);
    return true;
}

bool mx_assign(mx_engine *engine, const mx_experts *op, const mx_span *span, mx_routing *routing) {
    int count = span->count, experts = op->router.width, choices = count * op->top_k;
    routing->choices = mx_scratch_alloc(engine, choices * sizeof(mx_choice));
    routing->order = mx_scratch_alloc(engine, choices * sizeof(int));
    routing->starts = mx_scratch_alloc(engine, (experts + 2) * sizeof(int));
    mx_expert_request *requests = mx_scratch_alloc(engine, experts * sizeof *requests);
    if (!routing->choices || !routing->order || !routing->starts || !requests)
        return false;
    routing_job job = {op, rows_of(op->router, span), routing->choices};
    mx_share(engine, choose_experts, &job, count, (size_t)experts * op->top_k * LANES);
    int request_count = op->store && count == 1 ? drop_cold(op, span->drop_below, routing->choices, requests) : 0;
    sort_by_expert(routing, experts, choices);
    if (!op->store)
        return true;
    for (int expert = 0; expert < experts; expert++) {
        if (routing->starts[expert + 1] > routing->starts[expert])
            requests[request_count++] =
                (mx_expert_request){expert, routing->starts[expert + 1] - routing->starts[expert], false};
    }
    op->store->request(op->store, op->layer, requests, request_count, count);
    return count > 1 || !op->prefetch_count || prefetch_experts(engine, op, span->first);
}

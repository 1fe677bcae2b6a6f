// What the matmuls leave of a feed-forward network: sigmoid routing, the experts' biases, and the rarer activations.
#include "routing.h"

INLINE bool is_among(int index, const int *chosen, int count) {
    bool is_found = false;
    for (int i = 0; i < count; i++)
        is_found |= chosen[i] == index;
    return is_found;
}

INLINE float two_largest(const float *scores, int count) {
    float best = -INFINITE, second = -INFINITE;
    for (int i = 0; i < count; i++) {
        second = __builtin_fmaxf(second, __builtin_fminf(best, scores[i]));
        best = __builtin_fmaxf(best, scores[i]);
    }
    return best + second;
}

// A block for each token, with four words of shared memory for each expert.
KERNEL(route_by_sigmoid, ROW_THREADS, 1, Route) {
    const int experts = args->experts, size = experts / args->groups;
    const size_t start = (size_t)block_index(X) * experts;
    int *keys = (int *)shared_memory(), *chosen = keys + experts;
    float *scores = (float *)(chosen + experts), *of_groups = scores + experts;
    let_next_kernel_start();
    await_inputs();
    for (int expert = thread_index(); expert < experts; expert += ROW_THREADS)
        scores[expert] = sigmoid(args->source[start + expert]) + args->bias[expert];
    if (args->groups > 1) {
        sync_block();
        for (int group = thread_index(); group < args->groups; group += ROW_THREADS)
            of_groups[group] = two_largest(scores + group * size, size);
        choose_experts(chosen, keys, of_groups, args->groups, args->used_groups);
        for (int expert = thread_index(); expert < experts; expert += ROW_THREADS) {
            if (!is_among(expert / size, chosen, args->used_groups))
                scores[expert] = -INFINITE;
        }
    }
    choose_experts(chosen, keys, scores, experts, args->top_k);
    for (int expert = thread_index(); expert < experts; expert += ROW_THREADS)
        args->out[start + expert] =
            is_among(expert, chosen, args->top_k) ? -softplus(-args->source[start + expert]) : -INFINITE;
}

// The whole block must call it, with the shared memory of `route`.
INLINE const int *experts_of(const Routing *routing, size_t token) {
    int *keys = (int *)shared_memory(), *chosen = keys + routing->experts;
    choose_experts(chosen, keys, routing->router + token * routing->experts, routing->experts, routing->top_k);
    return chosen;
}

// gpt-oss's activation, which ops.Activation defines.
INLINE float clamped(float gate, float up) {
    const float limit = 7, steepness = 1.702f;
    gate = gate > limit ? limit : gate, up = up > limit ? limit : up < -limit ? -limit : up;
    return gate * sigmoid(steepness * gate) * (up + 1);
}

// A thread for each column of each row (axis X).
KERNEL(activate_rows, ROW_THREADS, 1, Activating) {
    const int column = block_index(Y) * ROW_THREADS + thread_index(), row = block_index(X), top_k = args->routing.top_k;
    const size_t at = (size_t)row * args->width + column;
    let_next_kernel_start();
    await_inputs();
    const size_t expert = args->gate_bias || args->up_bias ? experts_of(&args->routing, row / top_k)[row % top_k] : 0;
    if (column >= args->width)
        return;
    float gate = args->gate[args->gate_width == 1 ? (size_t)row : at], up = args->up ? args->up[at] : 1;
    gate += args->gate_bias ? args->gate_bias[expert * args->width + column] : 0;
    up += args->up_bias ? args->up_bias[expert * args->width + column] : 0;
    args->out[at] =
        args->activation == ACTIVATION_CLAMPED ? clamped(gate, up) : activate_any(args->activation, gate) * up;
}

// A thread for each column of each token (axis X).
KERNEL(start_mixture, ROW_THREADS, 1, MixtureStart) {
    const Mixture *op = &args->mixture;
    const int column = block_index(Y) * ROW_THREADS + thread_index(), top_k = op->routing.top_k;
    const size_t token = block_index(X);
    let_next_kernel_start();
    await_inputs();
    const int *chosen = args->bias ? experts_of(&op->routing, token) : NULL;
    if (column >= op->width)
        return;
    const float *router = op->routing.router + token * op->routing.experts;
    float sum = 0, *out = op->out + token * op->width + column;
    for (int rank = 0; args->bias && rank < top_k; rank++)
        sum += expert_share(chosen, router, top_k, rank) * args->bias[(size_t)chosen[rank] * op->width + column];
    *out = sum * op->scale + (args->accumulate ? *out : 0);
}

// Gives each expert (axis X) its own head of every token, so that a matmul for experts multiplies heads.
KERNEL(list_heads, ROW_THREADS, 1, Routing) {
    const int head = block_index(X);
    let_next_kernel_start();
    await_inputs();
    if (thread_index() == 0)
        args->counts[head] = args->tokens;
    for (int token = thread_index(); token < args->tokens; token += ROW_THREADS)
        args->choices[head * args->tokens + token] = token * args->experts + head;
}

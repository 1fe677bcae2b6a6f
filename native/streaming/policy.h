// Which expert to evict: the one whose next use is expected to be furthest off.
//
// Layers come round in a fixed order, so if a token chooses an expert with chance p, its next use is expected after
// the layers up to its own, and 1 / p - 1 whole tokens more. Unlike LRU, that keeps the steadiest experts even in a
// cache that cannot hold one token's.
#pragma once
#include <math.h>

// p is estimated from two running averages of an expert's use: over the last few tokens, and over many.
typedef struct {
    float lately, usually;
} mx_demand;

static const float LATELY_MEMORY = 0.6f, USUAL_MEMORY = 0.97f, LATELY_SHARE = 0.15f, LEAST_CHANCE = 1e-4f;

// Decays the averages before a batch's choices are added. Returns the weight of one token's choice.
static inline mx_demand mx_age_demands(mx_demand *demands, int experts, int tokens) {
    float lately = powf(LATELY_MEMORY, tokens), usually = powf(USUAL_MEMORY, tokens);
    for (mx_demand *demand = demands; demand < demands + experts; demand++) {
        // Far below LEAST_CHANCE they become 0, and never subnormal.
        demand->lately = demand->lately > 1e-9f ? demand->lately * lately : 0;
        demand->usually = demand->usually > 1e-9f ? demand->usually * usually : 0;
    }
    return (mx_demand){(1 - lately) / tokens, (1 - usually) / tokens};
}

static inline float mx_layers_until_use(mx_demand demand, int layers_until_own, int layers) {
    float chance = LATELY_SHARE * demand.lately + (1 - LATELY_SHARE) * demand.usually + LEAST_CHANCE;
    return layers_until_own + (1 / chance - 1) * layers;
}

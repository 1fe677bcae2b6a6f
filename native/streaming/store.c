// Tracks which expert is in which slot. Only the engine's calling thread runs this; the I/O threads see only loads.
#include "io_threads.h"
#include "policy.h"
#include "system.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    mx_load load; // `layer` is NULL while the slot is empty
    bool is_pinned, is_prefetched;
} slot;

// An expert of the present request that has not been handed out. Its slot is NULL until one is free.
typedef struct {
    int expert;
    slot *place;
} claim;

struct mx_cache {
    mx_store store;
    mx_io_threads *io;
    const mx_layer *layers;
    int layer_count, experts, slot_count;
    bool overlap;
    slot *slots;
    int *pool_starts;   // [pools + 1], into `slots`
    slot **places;      // [layer][expert]
    mx_demand *demands; // [layer][expert]

    int layer; // of the present request
    claim *claims;
    slot **handed, **prefetched;
    int claim_count, handed_count, prefetched_count;
    double handed_at;
    mx_counters counters;
};

static size_t index_of(const mx_cache *cache, int layer, int expert) { return (size_t)layer * cache->experts + expert; }
static int layer_of(const mx_cache *cache, const slot *used) { return (int)(used->load.layer - cache->layers); }

static void empty(mx_cache *cache, slot *freed) {
    if (freed->load.layer)
        cache->places[index_of(cache, layer_of(cache, freed), freed->load.expert)] = NULL;
    freed->load.layer = NULL;
}

// The slot to evict, or NULL if every slot of the pool is in use or being read into.
static slot *victim(mx_cache *cache, int pool) {
    slot *found = NULL;
    float furthest = -1;
    for (slot *s = cache->slots + cache->pool_starts[pool]; s < cache->slots + cache->pool_starts[pool + 1]; s++) {
        if (!s->load.layer)
            return s;
        if (s->is_pinned || !mx_is_loaded(&s->load))
            continue;
        int layer = layer_of(cache, s), ahead = layer - cache->layer + (layer > cache->layer ? 0 : cache->layer_count);
        float wait =
            mx_layers_until_use(cache->demands[index_of(cache, layer, s->load.expert)], ahead, cache->layer_count);
        if (wait > furthest)
            furthest = wait, found = s;
    }
    return found;
}

// A pinned slot that the expert is being read into, or NULL if none is free.
static slot *fetch(mx_cache *cache, int layer, int expert) {
    slot *taken = victim(cache, cache->layers[layer].pool);
    if (taken) {
        empty(cache, taken);
        cache->places[index_of(cache, layer, expert)] = taken;
        taken->load.layer = &cache->layers[layer];
        taken->load.expert = expert;
        taken->is_pinned = true;
        mx_start_load(cache->io, &taken->load);
    }
    return taken;
}

// Returns whether every claim has a slot.
static bool fetch_claims(mx_cache *cache) {
    for (claim *c = cache->claims; c < cache->claims + cache->claim_count; c++) {
        if (!c->place && !(c->place = fetch(cache, cache->layer, c->expert)))
            return false;
    }
    return true;
}

static void release_handed(mx_cache *cache) {
    if (cache->handed_count)
        cache->counters.expert_seconds += mx_seconds() - cache->handed_at;
    while (cache->handed_count)
        cache->handed[--cache->handed_count]->is_pinned = false;
}

static bool holds(mx_store *store, int layer, int expert) {
    mx_cache *cache = (mx_cache *)store;
    return cache->places[index_of(cache, layer, expert)];
}

static void request(mx_store *store, int layer, const mx_expert_request *requests, int count, int tokens) {
    mx_cache *cache = (mx_cache *)store;
    release_handed(cache);
    while (cache->claim_count) { // left by a batch that was given up
        slot *place = cache->claims[--cache->claim_count].place;
        if (place)
            place->is_pinned = false;
    }
    for (int i = 0; i < cache->prefetched_count; i++)
        cache->prefetched[i]->is_pinned = false;

    cache->layer = layer;
    mx_demand *demands = cache->demands + index_of(cache, layer, 0);
    mx_demand each = mx_age_demands(demands, cache->experts, tokens);
    for (const mx_expert_request *wanted = requests; wanted < requests + count; wanted++) {
        demands[wanted->expert].lately += each.lately * wanted->tokens;
        demands[wanted->expert].usually += each.usually * wanted->tokens;
        slot *place = cache->places[index_of(cache, layer, wanted->expert)];
        if (wanted->is_dropped) {
            cache->counters.dropped++;
            continue;
        }
        ++*(place && !place->is_prefetched ? &cache->counters.hits : &cache->counters.misses);
        if (place)
            place->is_pinned = true;
        cache->claims[cache->claim_count++] = (claim){wanted->expert, place};
    }

    while (cache->prefetched_count) {
        slot *prediction = cache->prefetched[--cache->prefetched_count];
        if (prediction->is_prefetched && !prediction->is_pinned && mx_cancel_load(cache->io, &prediction->load))
            empty(cache, prediction);
        prediction->is_prefetched = false;
    }
    fetch_claims(cache);
}

static void prefetch_experts(mx_store *store, const int *experts, int count) {
    mx_cache *cache = (mx_cache *)store;
    int layer = cache->layer + 1;
    if (layer == cache->layer_count || !fetch_claims(cache))
        return;
    for (int i = 0; i < count; i++) {
        slot *place = cache->places[index_of(cache, layer, experts[i])];
        if (place)
            (cache->prefetched[cache->prefetched_count++] = place)->is_pinned = true;
    }
    for (int i = 0; i < count; i++) {
        slot *place = holds(store, layer, experts[i]) ? NULL : fetch(cache, layer, experts[i]);
        if (place)
            (cache->prefetched[cache->prefetched_count++] = place)->is_prefetched = true;
    }
}

// Hands out the requested experts that are loaded. Without `overlap`, it gives none until all with a slot are loaded.
static int hand_out(mx_cache *cache, mx_held_expert *wave) {
    for (claim *c = cache->claims; !cache->overlap && c < cache->claims + cache->claim_count; c++) {
        if (c->place && !mx_is_loaded(&c->place->load))
            return 0;
    }
    int left = 0;
    for (claim *c = cache->claims; c < cache->claims + cache->claim_count; c++) {
        if (!c->place || !mx_is_loaded(&c->place->load)) {
            cache->claims[left++] = *c;
            continue;
        }
        wave[cache->handed_count].expert = c->expert;
        for (int matrix = 0; matrix < MX_EXPERT_MATRICES; matrix++)
            wave[cache->handed_count].bodies[matrix] = mx_loaded_matrix(&c->place->load, matrix);
        cache->handed[cache->handed_count++] = c->place;
    }
    cache->claim_count = left;
    return cache->handed_count;
}

static int next(mx_store *store, mx_held_expert *wave) {
    mx_cache *cache = (mx_cache *)store;
    release_handed(cache);
    if (mx_io_fault(cache->io).error)
        return -1;
    while (cache->claim_count) {
        int64_t finished = mx_finished_loads(cache->io);
        fetch_claims(cache);
        if (hand_out(cache, wave))
            break;
        double since = mx_seconds();
        if (!mx_wait_for_load(cache->io, finished))
            return -1;
        cache->counters.stall_seconds += mx_seconds() - since;
    }
    cache->handed_at = mx_seconds();
    return cache->handed_count;
}

static bool make_slots(mx_cache *cache, const mx_slot_pool *pools, int count) {
    if (!(cache->pool_starts = calloc(count + 1, sizeof(int))))
        return false;
    for (int i = 0; i < count; i++)
        cache->pool_starts[i + 1] = cache->pool_starts[i] + pools[i].slots;
    if (!(cache->slots = calloc(cache->slot_count = cache->pool_starts[count], sizeof(slot))))
        return false;
    for (const mx_layer *layer = cache->layers; layer < cache->layers + cache->layer_count; layer++) {
        const mx_slot_pool *pool = &pools[layer->pool];
        for (int i = 0; i < pool->slots; i++)
            cache->slots[cache->pool_starts[layer->pool] + i].load.memory = pool->memory + i * mx_slot_bytes(layer);
    }
    return true;
}

mx_cache *mx_cache_open(const mx_layer *layers, int layer_count, int experts, const mx_slot_pool *pools, int pool_count,
                        int io_threads, bool overlap) {
    mx_cache *cache = malloc(sizeof *cache);
    if (!cache)
        return NULL;
    *cache = (mx_cache){
        .store = {holds, request, prefetch_experts, next},
        .io = mx_io_open(io_threads),
        .layers = layers,
        .layer_count = layer_count,
        .experts = experts,
        .overlap = overlap,
        .places = calloc((size_t)layer_count * experts, sizeof(slot *)),
        .demands = calloc((size_t)layer_count * experts, sizeof(mx_demand)),
        .claims = calloc(experts, sizeof(claim)),
        .handed = calloc(experts, sizeof(slot *)),
        .prefetched = calloc(experts, sizeof(slot *)),
    };
    if (cache->io && cache->places && cache->demands && cache->claims && cache->handed && cache->prefetched &&
        make_slots(cache, pools, pool_count))
        return cache;
    mx_cache_close(cache);
    return NULL;
}

void mx_cache_close(mx_cache *cache) {
    if (cache->io)
        mx_io_close(cache->io);
    void *arrays[] = {cache->slots,  cache->pool_starts, cache->places,     cache->demands,
                      cache->claims, cache->handed,      cache->prefetched, cache};
    for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++)
        free(arrays[i]);
}

void mx_cache_clear(mx_cache *cache) {
    request(&cache->store, 0, NULL, 0, 1); // Nothing stays pinned.
    for (slot *s = cache->slots; s < cache->slots + cache->slot_count; s++) {
        int64_t finished;
        do
            finished = mx_finished_loads(cache->io);
        while (!mx_is_loaded(&s->load) && mx_wait_for_load(cache->io, finished));
        if (mx_is_loaded(&s->load))
            empty(cache, s);
    }
    memset(cache->demands, 0, (size_t)cache->layer_count * cache->experts * sizeof(mx_demand));
}

mx_counters mx_cache_counters(mx_cache *cache) {
    mx_count_reads(cache->io, &cache->counters);
    return cache->counters;
}

mx_fault mx_cache_fault(mx_cache *cache) { return mx_io_fault(cache->io); }

// Tracks which expert is in which slot. Only the engine's calling thread runs this; the I/O threads see only loads.
#include "io_threads.h"
#include "policy.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    mx_load load; // `layer` is NULL while the slot is empty
    bool is_pinned, is_foreseen;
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
    int *shelf_starts;  // [shelves + 1], into `slots`
    slot **places;      // [layer][expert]
    mx_demand *demands; // [layer][expert]

    int layer; // of the present request
    claim *claims;
    slot **handed, **foreseen;
    int claim_count, handed_count, foreseen_count;
    double handed_at;
    mx_tally tally;
};

static size_t index_of(const mx_cache *cache, int layer, int expert) { return (size_t)layer * cache->experts + expert; }
static int layer_of(const mx_cache *cache, const slot *used) { return (int)(used->load.layer - cache->layers); }

static void empty(mx_cache *cache, slot *freed) {
    if (freed->load.layer)
        cache->places[index_of(cache, layer_of(cache, freed), freed->load.expert)] = NULL;
    freed->load.layer = NULL;
}

// The slot to evict, or NULL if every slot of the shelf is in use or being read into.
static slot *victim(mx_cache *cache, int shelf) {
    slot *found = NULL;
    float furthest = -1;
    for (slot *s = cache->slots + cache->shelf_starts[shelf]; s < cache->slots + cache->shelf_starts[shelf + 1]; s++) {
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
    slot *taken = victim(cache, cache->layers[layer].shelf);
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
        cache->tally.expert_seconds += mx_seconds() - cache->handed_at;
    while (cache->handed_count)
        cache->handed[--cache->handed_count]->is_pinned = false;
}

static bool holds(mx_store *store, int layer, int expert) {
    mx_cache *cache = (mx_cache *)store;
    return cache->places[index_of(cache, layer, expert)];
}

static void request(mx_store *store, int layer, const mx_expert_request *wishes, int count, int tokens) {
    mx_cache *cache = (mx_cache *)store;
    release_handed(cache);
    while (cache->claim_count) { // left by a batch that was given up
        slot *place = cache->claims[--cache->claim_count].place;
        if (place)
            place->is_pinned = false;
    }
    for (int i = 0; i < cache->foreseen_count; i++)
        cache->foreseen[i]->is_pinned = false;

    cache->layer = layer;
    mx_demand *demands = cache->demands + index_of(cache, layer, 0);
    mx_demand each = mx_age_demands(demands, cache->experts, tokens);
    for (const mx_expert_request *wish = wishes; wish < wishes + count; wish++) {
        demands[wish->expert].lately += each.lately * wish->tokens;
        demands[wish->expert].usually += each.usually * wish->tokens;
        slot *place = cache->places[index_of(cache, layer, wish->expert)];
        if (wish->is_dropped) {
            cache->tally.dropped++;
            continue;
        }
        ++*(place && !place->is_foreseen ? &cache->tally.hits : &cache->tally.misses);
        if (place)
            place->is_pinned = true;
        cache->claims[cache->claim_count++] = (claim){wish->expert, place};
    }

    while (cache->foreseen_count) {
        slot *guess = cache->foreseen[--cache->foreseen_count];
        if (guess->is_foreseen && !guess->is_pinned && mx_cancel_load(cache->io, &guess->load))
            empty(cache, guess);
        guess->is_foreseen = false;
    }
    fetch_claims(cache);
}

static void foresee(mx_store *store, const int *experts, int count) {
    mx_cache *cache = (mx_cache *)store;
    int layer = cache->layer + 1;
    if (layer == cache->layer_count || !fetch_claims(cache))
        return;
    for (int i = 0; i < count; i++) {
        slot *place = cache->places[index_of(cache, layer, experts[i])];
        if (place)
            (cache->foreseen[cache->foreseen_count++] = place)->is_pinned = true;
    }
    for (int i = 0; i < count; i++) {
        slot *place = holds(store, layer, experts[i]) ? NULL : fetch(cache, layer, experts[i]);
        if (place)
            (cache->foreseen[cache->foreseen_count++] = place)->is_foreseen = true;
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
        cache->tally.stall_seconds += mx_seconds() - since;
    }
    cache->handed_at = mx_seconds();
    return cache->handed_count;
}

static bool make_slots(mx_cache *cache, const mx_slot_pool *shelves, int count) {
    if (!(cache->shelf_starts = calloc(count + 1, sizeof(int))))
        return false;
    for (int i = 0; i < count; i++)
        cache->shelf_starts[i + 1] = cache->shelf_starts[i] + shelves[i].slots;
    if (!(cache->slots = calloc(cache->slot_count = cache->shelf_starts[count], sizeof(slot))))
        return false;
    for (const mx_layer *layer = cache->layers; layer < cache->layers + cache->layer_count; layer++) {
        const mx_slot_pool *shelf = &shelves[layer->shelf];
        for (int i = 0; i < shelf->slots; i++)
            cache->slots[cache->shelf_starts[layer->shelf] + i].load.memory = shelf->memory + i * mx_slot_bytes(layer);
    }
    return true;
}

mx_cache *mx_cache_open(const mx_layer *layers, int layer_count, int experts, const mx_slot_pool *shelves,
                        int shelf_count, int io_threads, bool overlap) {
    mx_cache *cache = malloc(sizeof *cache);
    if (!cache)
        return NULL;
    *cache = (mx_cache){
        .store = {holds, request, foresee, next},
        .io = mx_io_open(io_threads),
        .layers = layers,
        .layer_count = layer_count,
        .experts = experts,
        .overlap = overlap,
        .places = calloc((size_t)layer_count * experts, sizeof(slot *)),
        .demands = calloc((size_t)layer_count * experts, sizeof(mx_demand)),
        .claims = calloc(experts, sizeof(claim)),
        .handed = calloc(experts, sizeof(slot *)),
        .foreseen = calloc(experts, sizeof(slot *)),
    };
    if (cache->io && cache->places && cache->demands && cache->claims && cache->handed && cache->foreseen &&
        make_slots(cache, shelves, shelf_count))
        return cache;
    mx_cache_close(cache);
    return NULL;
}

void mx_cache_close(mx_cache *cache) {
    if (cache->io)
        mx_io_close(cache->io);
    void *arrays[] = {cache->slots,  cache->shelf_starts, cache->places,   cache->demands,
                      cache->claims, cache->handed,       cache->foreseen, cache};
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

mx_tally mx_cache_tally(mx_cache *cache) {
    mx_count_reads(cache->io, &cache->tally);
    return cache->tally;
}

mx_fault mx_cache_fault(mx_cache *cache) { return mx_io_fault(cache->io); }

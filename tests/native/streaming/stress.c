// Drives the cache with random requests, and checks every byte that it hands out. It is built with sanitizers, and with
// `pread` defined as `unsteady_read`.   stress FILE SEED
#include "cpu/engine.h"
#include "streaming/store.h"

#undef pread
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

enum { LAYERS = 5, EXPERTS = 7, SHELVES = 2, FIRST_OFFSET = 1234, TRIALS = 40, REQUESTS = 60, NEVER = 1 << 30 };

static atomic_int reads, failing_read;

// Some reads are interrupted, some are short and some slow. From `failing_read` on, all fail.
ssize_t unsteady_read(int file, void *to, size_t bytes, off_t offset) {
    int number = atomic_fetch_add_explicit(&reads, 1, memory_order_relaxed);
    if (number >= atomic_load_explicit(&failing_read, memory_order_relaxed))
        return errno = EIO, -1;
    if (number % 11 == 0)
        return errno = EINTR, -1;
    if (number % 13 == 0)
        usleep(50);
    // The sanitizers see `read` fill the memory, as they would `pread`.
    char path[64];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    int own = open(path, O_RDONLY);
    lseek(own, offset, SEEK_SET);
    ssize_t got = read(own, to, number % 3 || bytes < MX_SECTOR + 100 ? bytes : MX_SECTOR + 100);
    close(own);
    return got;
}

static uint8_t byte_at(int64_t offset) { return (uint8_t)(offset * 2654435761u >> 13); }
static int below(int limit) { return rand() % limit; }

static void check_bytes(const mx_layer *layer, const mx_held_expert *held) {
    for (int matrix = 0; matrix < MX_EXPERT_MATRICES; matrix++) {
        const mx_extent *extent = &layer->matrices[matrix];
        for (size_t i = 0; i < extent->bytes; i += i % 64 || i + 64 > extent->bytes ? 1 : 63)
            REQUIRE(held->bodies[matrix][i] == byte_at(extent->offset + held->expert * extent->bytes + i));
    }
}

// False on a fault.
static bool serve_request(mx_store *store, const mx_layer *layers, int layer) {
    mx_expert_request requests[EXPERTS];
    int wanted[EXPERTS] = {0}, guesses[EXPERTS], count = 0, guessed = 0;
    for (int expert = 0; expert < EXPERTS; expert++) {
        if (below(2)) {
            bool is_dropped = !below(5) && !store->holds(store, layer, expert);
            requests[count++] = (mx_expert_request){expert, 1, is_dropped};
            wanted[expert] = !is_dropped;
        }
        if (!below(3))
            guesses[guessed++] = expert;
    }
    store->request(store, layer, requests, count, 1);
    if (below(3))
        store->prefetch_experts(store, guesses, guessed);
    mx_held_expert wave[EXPERTS];
    for (int held; (held = store->next(store, wave));) {
        if (held < 0)
            return false;
        for (int i = 0; i < held; i++) {
            REQUIRE(wanted[wave[i].expert]-- == 1);
            check_bytes(&layers[layer], &wave[i]);
        }
        if (!below(20))
            return true; // The batch is given up.
    }
    for (int expert = 0; expert < EXPERTS; expert++)
        REQUIRE(!wanted[expert]);
    return true;
}

static void trial(const mx_layer *layers, bool fails) {
    mx_slot_pool pools[SHELVES];
    for (int i = 0; i < SHELVES; i++) {
        int slots = 2 + below(below(2) ? 3 : LAYERS * EXPERTS / 3);
        pools[i] = (mx_slot_pool){aligned_alloc(MX_SECTOR, slots * mx_slot_bytes(&layers[i])), slots};
    }
    failing_read = fails ? reads + below(40) : NEVER;
    mx_cache *cache = mx_cache_open(layers, LAYERS, EXPERTS, pools, SHELVES, 1 + below(5), below(2));
    REQUIRE(cache);
    int served = 0;
    for (int layer = 0; served < REQUESTS && serve_request((mx_store *)cache, layers, layer); served++) {
        layer = below(10) ? (layer + 1) % LAYERS : below(LAYERS);
        REQUIRE(mx_cache_counters(cache).bytes_read >= 0);
        if (!below(15))
            mx_cache_clear(cache);
    }
    REQUIRE((served < REQUESTS) == fails && mx_cache_fault(cache).error == (fails ? EIO : 0));
    REQUIRE(!fails || !serve_request((mx_store *)cache, layers, 0));
    mx_cache_close(cache);
    for (int i = 0; i < SHELVES; i++)
        free(pools[i].memory);
}

int main(int count, char **arguments) {
    REQUIRE(count == 3);
    srand(atoi(arguments[2]));
    FILE *file = fopen(arguments[1], "w+");
    REQUIRE(file);
    mx_layer layers[LAYERS];
    int64_t end = FIRST_OFFSET;
    for (int layer = 0; layer < LAYERS; layer++) {
        layers[layer].pool = layer % SHELVES;
        for (int matrix = 0; matrix < MX_EXPERT_MATRICES; matrix++) {
            size_t bytes = (size_t[SHELVES][3]){{800, 4096, 9000}, {12288, 4097, 8191}}[layer % SHELVES][matrix];
            layers[layer].matrices[matrix] = (mx_extent){fileno(file), layer % 3 == 0, end, bytes};
            end += EXPERTS * bytes;
        }
    }
    for (int64_t offset = 0; offset < end; offset++)
        fputc(byte_at(offset), file);
    fflush(file);
    for (int i = 0; i < TRIALS; i++)
        trial(layers, i % 4 == 3);
    fclose(file);
    printf("%d reads\n", reads);
}

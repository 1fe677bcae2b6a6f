#include "io_threads.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

struct mx_io_threads {
    pthread_mutex_t lock; // guards all the fields below
    pthread_cond_t queued, ended;
    mx_load *first, **end; // the queue of loads that have a matrix no thread has begun
    int reading, started;
    int64_t finished, bytes_read;
    double reading_since, reading_seconds;
    mx_fault fault;
    bool closing;
    pthread_t threads[];
};

double mx_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static size_t whole_sectors(size_t bytes) { return (bytes + MX_SECTOR - 1) / MX_SECTOR * MX_SECTOR; }

// A matrix is read with the rest of its first and last sectors, and used where it lands.
static size_t room_before(const mx_layer *layer, int matrix) {
    size_t bytes = 0;
    for (int i = 0; i < matrix; i++)
        bytes += whole_sectors(layer->matrices[i].bytes) + MX_SECTOR;
    return bytes;
}

size_t mx_slot_bytes(const mx_layer *layer) { return room_before(layer, MX_EXPERT_MATRICES); }

static int64_t offset_of(const mx_load *load, int matrix) {
    const mx_extent *extent = &load->layer->matrices[matrix];
    return extent->offset + (int64_t)load->expert * extent->bytes;
}

const uint8_t *mx_loaded_matrix(const mx_load *load, int matrix) {
    return load->memory + room_before(load->layer, matrix) + offset_of(load, matrix) % MX_SECTOR;
}

static mx_fault read_matrix(const mx_load *load, int matrix, size_t *done) {
    const mx_extent *extent = &load->layer->matrices[matrix];
    size_t lead = offset_of(load, matrix) % MX_SECTOR, needed = lead + extent->bytes;
    int64_t start = offset_of(load, matrix) - lead;
    uint8_t *to = load->memory + room_before(load->layer, matrix);
    for (*done = 0; *done < needed;) {
        size_t from = extent->is_direct ? *done / MX_SECTOR * MX_SECTOR : *done;
        ssize_t got = pread(extent->file, to + from, whole_sectors(needed) - from, start + from);
        if (got < 0 && errno == EINTR)
            continue;
        if (got < 0 || from + got <= *done)
            return (mx_fault){got < 0 ? errno : MX_ENDS_EARLY, extent->file, start + *done};
        *done = from + got;
    }
#if defined(POSIX_FADV_DONTNEED)
    if (!extent->is_direct)
        posix_fadvise(extent->file, start, whole_sectors(needed), POSIX_FADV_DONTNEED);
#endif
    return (mx_fault){0};
}

static void unlink_load(mx_io_threads *io, mx_load **link) {
    if (!(*link = (*link)->next))
        io->end = link;
}

static void *serve(void *argument) {
    mx_io_threads *io = argument;
    pthread_mutex_lock(&io->lock);
    while (!io->closing) {
        mx_load *load = io->first;
        if (!load || io->fault.error) {
            pthread_cond_wait(&io->queued, &io->lock);
            continue;
        }
        int matrix = load->begun++;
        if (load->begun == MX_EXPERT_MATRICES)
            unlink_load(io, &io->first);
        if (!io->reading++)
            io->reading_since = mx_seconds();
        pthread_mutex_unlock(&io->lock);

        size_t bytes;
        mx_fault fault = read_matrix(load, matrix, &bytes);

        pthread_mutex_lock(&io->lock);
        io->bytes_read += bytes;
        if (!--io->reading)
            io->reading_seconds += mx_seconds() - io->reading_since;
        if (fault.error && !io->fault.error)
            io->fault = fault;
        bool is_last = !fault.error && atomic_fetch_sub(&load->unfinished, 1) == 1;
        io->finished += is_last;
        if (is_last || fault.error)
            pthread_cond_signal(&io->ended);
    }
    pthread_mutex_unlock(&io->lock);
    return NULL;
}

void mx_start_load(mx_io_threads *io, mx_load *load) {
    pthread_mutex_lock(&io->lock);
    load->begun = 0;
    load->next = NULL;
    atomic_store(&load->unfinished, MX_EXPERT_MATRICES);
    *io->end = load;
    io->end = &load->next;
    pthread_mutex_unlock(&io->lock);
    for (int i = 0; i < MX_EXPERT_MATRICES; i++)
        pthread_cond_signal(&io->queued);
}

bool mx_cancel_load(mx_io_threads *io, mx_load *load) {
    pthread_mutex_lock(&io->lock);
    bool is_untouched = !load->begun;
    if (is_untouched) {
        mx_load **link = &io->first;
        while (*link != load)
            link = &(*link)->next;
        unlink_load(io, link);
        atomic_store(&load->unfinished, 0);
    }
    pthread_mutex_unlock(&io->lock);
    return is_untouched;
}

int64_t mx_finished_loads(mx_io_threads *io) {
    pthread_mutex_lock(&io->lock);
    int64_t finished = io->finished;
    pthread_mutex_unlock(&io->lock);
    return finished;
}

bool mx_wait_for_load(mx_io_threads *io, int64_t finished) {
    pthread_mutex_lock(&io->lock);
    while (io->finished == finished && !io->fault.error)
        pthread_cond_wait(&io->ended, &io->lock);
    bool is_sound = !io->fault.error;
    pthread_mutex_unlock(&io->lock);
    return is_sound;
}

mx_fault mx_io_fault(mx_io_threads *io) {
    pthread_mutex_lock(&io->lock);
    mx_fault fault = io->fault;
    pthread_mutex_unlock(&io->lock);
    return fault;
}

void mx_count_reads(mx_io_threads *io, mx_counters *counters) {
    pthread_mutex_lock(&io->lock);
    counters->bytes_read = io->bytes_read;
    counters->reading_seconds = io->reading_seconds + (io->reading ? mx_seconds() - io->reading_since : 0);
    pthread_mutex_unlock(&io->lock);
}

mx_io_threads *mx_io_open(int count) {
    mx_io_threads *io = calloc(1, sizeof *io + count * sizeof *io->threads);
    if (!io)
        return NULL;
    io->end = &io->first;
    pthread_mutex_init(&io->lock, NULL);
    pthread_cond_init(&io->queued, NULL);
    pthread_cond_init(&io->ended, NULL);
    for (; io->started < count; io->started++) {
        if (pthread_create(&io->threads[io->started], NULL, serve, io)) {
            mx_io_close(io);
            return NULL;
        }
    }
    return io;
}

void mx_io_close(mx_io_threads *io) {
    pthread_mutex_lock(&io->lock);
    io->closing = true;
    pthread_cond_broadcast(&io->queued);
    pthread_mutex_unlock(&io->lock);
    for (int i = 0; i < io->started; i++)
        pthread_join(io->threads[i], NULL);
    pthread_cond_destroy(&io->queued);
    pthread_cond_destroy(&io->ended);
    pthread_mutex_destroy(&io->lock);
    free(io);
}

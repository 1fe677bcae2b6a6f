#include "io_threads.h"
#include "system.h"

#include <stdlib.h>

enum { QUEUED, ENDED }; // the monitor's conditions

struct mx_io_threads {
    mx_monitor *lock;      // guards all the fields below
    mx_load *first, **end; // the queue of loads that have a matrix no thread has begun
    int reading, started;
    int64_t finished, bytes_read;
    double reading_since, reading_seconds;
    mx_fault fault;
    bool closing;
    mx_thread *threads[];
};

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
        int64_t got = mx_read_at(extent->file, to + from, whole_sectors(needed) - from, start + from);
        if (got < 0 || from + got <= *done)
            return (mx_fault){got < 0 ? -got : MX_ENDS_EARLY, extent->file, start + *done};
        *done = from + got;
    }
    if (!extent->is_direct)
        mx_evict(extent->file, start, whole_sectors(needed));
    return (mx_fault){0};
}

static void unlink_load(mx_io_threads *io, mx_load **link) {
    if (!(*link = (*link)->next))
        io->end = link;
}

static void serve(void *argument) {
    mx_io_threads *io = argument;
    mx_lock(io->lock);
    while (!io->closing) {
        mx_load *load = io->first;
        if (!load || io->fault.error) {
            mx_wait(io->lock, QUEUED);
            continue;
        }
        int matrix = load->begun++;
        if (load->begun == MX_EXPERT_MATRICES)
            unlink_load(io, &io->first);
        if (!io->reading++)
            io->reading_since = mx_seconds();
        mx_unlock(io->lock);

        size_t bytes;
        mx_fault fault = read_matrix(load, matrix, &bytes);

        mx_lock(io->lock);
        io->bytes_read += bytes;
        if (!--io->reading)
            io->reading_seconds += mx_seconds() - io->reading_since;
        if (fault.error && !io->fault.error)
            io->fault = fault;
        bool is_last = !fault.error && atomic_fetch_sub(&load->unfinished, 1) == 1;
        io->finished += is_last;
        if (is_last || fault.error)
            mx_wake_one(io->lock, ENDED);
    }
    mx_unlock(io->lock);
}

void mx_start_load(mx_io_threads *io, mx_load *load) {
    mx_lock(io->lock);
    load->begun = 0;
    load->next = NULL;
    atomic_store(&load->unfinished, MX_EXPERT_MATRICES);
    *io->end = load;
    io->end = &load->next;
    mx_unlock(io->lock);
    for (int i = 0; i < MX_EXPERT_MATRICES; i++)
        mx_wake_one(io->lock, QUEUED);
}

bool mx_cancel_load(mx_io_threads *io, mx_load *load) {
    mx_lock(io->lock);
    bool is_untouched = !load->begun;
    if (is_untouched) {
        mx_load **link = &io->first;
        while (*link != load)
            link = &(*link)->next;
        unlink_load(io, link);
        atomic_store(&load->unfinished, 0);
    }
    mx_unlock(io->lock);
    return is_untouched;
}

int64_t mx_finished_loads(mx_io_threads *io) {
    mx_lock(io->lock);
    int64_t finished = io->finished;
    mx_unlock(io->lock);
    return finished;
}

bool mx_wait_for_load(mx_io_threads *io, int64_t finished) {
    mx_lock(io->lock);
    while (io->finished == finished && !io->fault.error)
        mx_wait(io->lock, ENDED);
    bool is_sound = !io->fault.error;
    mx_unlock(io->lock);
    return is_sound;
}

mx_fault mx_io_fault(mx_io_threads *io) {
    mx_lock(io->lock);
    mx_fault fault = io->fault;
    mx_unlock(io->lock);
    return fault;
}

void mx_count_reads(mx_io_threads *io, mx_counters *counters) {
    mx_lock(io->lock);
    counters->bytes_read = io->bytes_read;
    counters->reading_seconds = io->reading_seconds + (io->reading ? mx_seconds() - io->reading_since : 0);
    mx_unlock(io->lock);
}

mx_io_threads *mx_io_open(int count) {
    mx_io_threads *io = calloc(1, sizeof *io + count * sizeof *io->threads);
    if (!io || !(io->lock = mx_monitor_open())) {
        free(io);
        return NULL;
    }
    io->end = &io->first;
    for (; io->started < count; io->started++) {
        if (!(io->threads[io->started] = mx_start_thread(serve, io, 0))) {
            mx_io_close(io);
            return NULL;
        }
    }
    return io;
}

void mx_io_close(mx_io_threads *io) {
    mx_lock(io->lock);
    io->closing = true;
    mx_wake_all(io->lock, QUEUED);
    mx_unlock(io->lock);
    for (int i = 0; i < io->started; i++)
        mx_join_thread(io->threads[i]);
    mx_monitor_close(io->lock);
    free(io);
}

// The schedule is as unfair as a GPU's may be, so that a missing barrier or wait changes the result: a warp runs until
// it must stop, the order turns round from block to block, and a background copy leaves NaN until it is awaited.
#define _GNU_SOURCE
#include "emulator.h"
#include "instructions.h"
#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

enum { MOST_THREADS = 1024, MOST_SEATS = 4, STACK_BYTES = 1 << 15, MOST_COPIES = 256, BARRIERS = 16, POISON = 0xFF };
enum { SHARED_ROOM = 1 << 18, SHARED_ALIGNMENT = 1024, GUARD_BYTES = 1 << 20 };

typedef enum { READY, AT_INSTRUCTION, AT_BARRIER, AT_SIGNAL, PAUSED, DONE } State;

typedef struct {
    void *to;
    const void *from;
    int bytes, group;
    const void *signal;
} Copy;

typedef struct {
    uint16_t senders, sent, round;
    int16_t copier; // the first thread of the warp whose copies have yet to land, or -1
} SignalState;

typedef struct {
    jmp_buf resume;
    bool started;
    State state;
    Instruction instruction;
    Operands *operands;
    int barrier, barrier_threads; // 0 for all that have not ended
    const SignalState *awaited;
    int awaited_parity;
    int group;
    unsigned issued, landed;
    Copy copies[MOST_COPIES];
    _Alignas(16) char stack[STACK_BYTES];
} Fiber;

// The place of a running block. It runs until it ends or waits for another, and then the next seat has its turn.
typedef struct {
    Fiber fibers[MOST_THREADS];
    uint8_t *room;
    Running running;
    bool taken, backwards;
} Seat;

Running running;
static Seat seats[MOST_SEATS];
static Fiber *fibers;
static bool progressed;
static jmp_buf scheduler;
static sigjmp_buf escape;
static const char *failure;
static void (*kernel)(const void *);
static const void *arguments;

static _Noreturn void fail(const char *why) {
    failure = why;
    siglongjmp(escape, 1);
}

static void on_signal(int number) {
    fail(number == SIGSEGV || number == SIGBUS ? "an access out of bounds" : "a misaligned access or too many threads");
}

static void stop(State state) {
    Fiber *self = &fibers[running.thread];
    self->state = state;
    if (!_setjmp(self->resume))
        _longjmp(scheduler, 1);
}

void emulate_named_barrier(int barrier, int threads) {
    fibers[running.thread].barrier = barrier, fibers[running.thread].barrier_threads = threads;
    stop(AT_BARRIER);
}

void emulate_barrier(void) { emulate_named_barrier(0, 0); }
void emulate_progress(void) { progressed = true; }
void emulate_pause(void) { stop(PAUSED); }

void emulate_warp(Instruction instruction, Operands *operands) {
    fibers[running.thread].instruction = instruction;
    fibers[running.thread].operands = operands;
    stop(AT_INSTRUCTION);
}

void emulate_copy(void *shared, const void *global, int bytes) {
    Fiber *self = &fibers[running.thread];
    if (((uintptr_t)shared | (uintptr_t)global | bytes) % (bytes < 16 ? bytes : 16))
        fail("a misaligned copy");
    if (self->issued - self->landed == MOST_COPIES)
        fail("too many copies in flight");
    memset(shared, POISON, bytes);
    self->copies[self->issued++ % MOST_COPIES] = (Copy){shared, global, bytes, self->group, 0};
}

void emulate_commit(void) { fibers[running.thread].group++; }

void emulate_await(int groups_left) {
    Fiber *self = &fibers[running.thread];
    for (; self->landed != self->issued; self->landed++) {
        Copy copy = self->copies[self->landed % MOST_COPIES];
        if (copy.group >= self->group - groups_left)
            break;
        memcpy(copy.to, copy.from, copy.bytes);
    }
}

void emulate_prepare_signal(void *signal, int senders) {
    *(SignalState *)signal = (SignalState){.senders = senders, .copier = -1};
}

void emulate_signal(void *signal) {
    SignalState *state = signal;
    progressed = true;
    if (++state->sent == state->senders)
        state->sent = 0, state->round++;
}

void emulate_signal_copies(void *signal) {
    Fiber *self = &fibers[running.thread];
    for (unsigned at = self->issued; at != self->landed && !self->copies[(at - 1) % MOST_COPIES].signal; at--)
        self->copies[(at - 1) % MOST_COPIES].signal = signal;
    ((SignalState *)signal)->copier = running.thread / LANES * LANES;
    emulate_signal(signal);
}

int emulate_has_ended(const void *signal, int round_parity) {
    return ((const SignalState *)signal)->round % 2 != round_parity;
}

static void land_copies(Fiber *fiber, const void *signal) {
    for (unsigned at = fiber->landed; at != fiber->issued; at++) {
        Copy *copy = &fiber->copies[at % MOST_COPIES];
        if (copy->signal == signal)
            memcpy(copy->to, copy->from, copy->bytes), copy->bytes = 0;
        fiber->landed += at == fiber->landed && !copy->bytes;
    }
}

void emulate_await_signal(void *signal, int round_parity) {
    SignalState *state = signal;
    fibers[running.thread].awaited = state, fibers[running.thread].awaited_parity = round_parity;
    while (!emulate_has_ended(signal, round_parity))
        stop(AT_SIGNAL);
    if (state->copier < 0 || state->sent)
        return;
    for (int lane = 0; lane < LANES; lane++)
        land_copies(&fibers[state->copier + lane], signal);
    state->copier = -1;
}

static void run_threads(void) {
    for (;;) {
        kernel(arguments);
        if (fibers[running.thread].landed != fibers[running.thread].issued)
            fail("a thread that ended with copies in flight");
        stop(DONE);
    }
}

static __attribute__((noinline)) void start(Fiber *fiber) {
    static ucontext_t context;
    fiber->started = true;
    fiber->issued = fiber->landed = 0;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = fiber->stack, .ss_size = STACK_BYTES};
    makecontext(&context, run_threads, 0);
    setcontext(&context);
}

static void resume(int thread) {
    running.thread = thread;
    if (_setjmp(scheduler))
        return;
    if (fibers[thread].started)
        _longjmp(fibers[thread].resume, 1);
    start(&fibers[thread]);
}

static bool can_go_on(const Fiber *fiber) {
    return fiber->state == READY || fiber->state == PAUSED ||
           (fiber->state == AT_SIGNAL && emulate_has_ended(fiber->awaited, fiber->awaited_parity));
}

// Runs a warp until some lane waits for another warp, or all are done.
static void run_warp(int first, bool backwards) {
    for (Fiber *lanes = fibers + first;; progressed = true) {
        Operands *operands[LANES];
        int in_state[DONE + 1] = {0};
        for (int i = 0; i < LANES; i++) {
            int lane = backwards ? LANES - 1 - i : i;
            if (can_go_on(&lanes[lane]))
                resume(first + lane), progressed |= lanes[lane].state != PAUSED;
            in_state[lanes[lane].state]++;
            operands[lane] = lanes[lane].operands;
        }
        if (!in_state[AT_INSTRUCTION] || in_state[AT_SIGNAL] || in_state[PAUSED])
            return;
        for (int lane = 0; lane < LANES; lane++) {
            if (lanes[lane].state != AT_INSTRUCTION || lanes[lane].instruction != lanes[0].instruction)
                fail("a warp's instruction that not all lanes reached");
            lanes[lane].state = READY;
        }
        if (!execute(lanes[0].instruction, operands))
            fail("an instruction with bad operands");
    }
}

// Lets the threads at each full barrier go on. Returns how many threads have not ended.
static int open_barriers(void) {
    int waiting[BARRIERS] = {0}, alive = 0;
    for (Fiber *fiber = fibers; fiber < fibers + running.threads; fiber++)
        waiting[fiber->barrier] += fiber->state == AT_BARRIER, alive += fiber->state != DONE;
    for (Fiber *fiber = fibers; fiber < fibers + running.threads; fiber++) {
        if (fiber->state == AT_BARRIER && waiting[fiber->barrier] == (fiber->barrier_threads ?: alive))
            fiber->state = READY, progressed = true;
    }
    return alive;
}

// Runs a block until it is done, or until all its threads wait. Returns whether it is done.
static bool run_block(bool backwards) {
    for (bool earlier = progressed;; earlier = true) {
        progressed = false;
        for (int first = 0; first < running.threads; first += LANES)
            run_warp(backwards ? running.threads - LANES - first : first, backwards);
        if (!open_barriers())
            return true;
        if (!progressed)
            return progressed = earlier, false;
    }
}

static bool waits_for_another_block(const Seat *seat) {
    for (int thread = 0; thread < running.threads; thread++) {
        if (seat->fibers[thread].state == PAUSED)
            return true;
    }
    return false;
}

// Shared memory ends as near to a guard as its alignment allows. The gap is poisoned, and checked afterwards.
static void take_seat(Seat *seat, int block, int shared_bytes) {
    static unsigned blocks_run;
    if (!seat->room) {
        seat->room = mmap(0, SHARED_ROOM + GUARD_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (seat->room == MAP_FAILED || mprotect(seat->room, SHARED_ROOM, PROT_READ | PROT_WRITE))
            fail("no room for shared memory");
    }
    const int padded = (shared_bytes + SHARED_ALIGNMENT - 1) / SHARED_ALIGNMENT * SHARED_ALIGNMENT;
    seat->running = running, seat->taken = true, seat->backwards = blocks_run++ % 2;
    seat->running.shared = memset(seat->room + SHARED_ROOM - padded, POISON, padded);
    for (int axis = 0; axis < 3; block /= running.grid[axis++])
        seat->running.block[axis] = block % running.grid[axis];
    for (int thread = 0; thread < running.threads; thread++)
        seat->fibers[thread].state = READY;
}

static void leave_seat(Seat *seat, int shared_bytes) {
    for (const uint8_t *at = running.shared + shared_bytes; at < seat->room + SHARED_ROOM; at++) {
        if (*at != POISON)
            fail("an access out of bounds");
    }
    seat->taken = false, progressed = true;
}

static void run_grid(int shared_bytes, int at_once) {
    const int blocks = running.grid[0] * running.grid[1] * running.grid[2];
    for (int started = 0, ended = 0; ended < blocks;) {
        progressed = false;
        for (Seat *seat = seats; seat < seats + at_once; seat++) {
            if (!seat->taken && started < blocks)
                take_seat(seat, started++, shared_bytes), progressed = true;
            if (!seat->taken)
                continue;
            running = seat->running, fibers = seat->fibers;
            if (run_block(seat->backwards))
                leave_seat(seat, shared_bytes), ended++;
            else if (!waits_for_another_block(seat))
                fail("a wait for a barrier or a signal that does not come");
        }
        if (!progressed)
            fail("blocks that wait for each other for ever");
    }
}

const char *emulate(void *function, const void *values, const unsigned *grid, int threads, int shared_bytes,
                    int at_once) {
    static const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP};
    enum { SIGNALS = sizeof signals / sizeof *signals };
    static struct sigaction before[SIGNALS];
    if (threads < LANES || threads > MOST_THREADS || threads % LANES || shared_bytes > SHARED_ROOM ||
        at_once > MOST_SEATS)
        return "a block of a shape that no GPU takes";
    kernel = function, arguments = values, failure = 0;
    running = (Running){.threads = threads, .grid = {grid[0], grid[1], grid[2]}};
    for (int i = 0; i < SIGNALS; i++)
        sigaction(signals[i], &(struct sigaction){.sa_handler = on_signal}, &before[i]);
    if (!sigsetjmp(escape, 1))
        run_grid(shared_bytes, at_once);
    for (int i = 0; i < SIGNALS; i++)
        sigaction(signals[i], &before[i], 0);
    for (Seat *seat = seats; failure && seat < seats + at_once; seat++) {
        seat->taken = false;
        for (int thread = 0; thread < threads; thread++)
            seat->fibers[thread].started = false;
    }
    return failure;
}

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

enum { MOST_THREADS = 1024, STACK_BYTES = 1 << 15, MOST_COPIES = 256, POISON = 0xFF };
enum { SHARED_ROOM = 1 << 18, SHARED_ALIGNMENT = 1024, GUARD_BYTES = 1 << 20 };

typedef enum { READY, AT_INSTRUCTION, AT_BARRIER, DONE } State;

typedef struct {
    void *to;
    const void *from;
    int bytes, group;
} Copy;

typedef struct {
    jmp_buf resume;
    bool started;
    State state;
    Instruction instruction;
    Operands *operands;
    int group;
    unsigned issued, landed;
    Copy copies[MOST_COPIES];
    _Alignas(16) char stack[STACK_BYTES];
} Fiber;

Running running;
static Fiber fibers[MOST_THREADS];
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

void emulate_barrier(void) { stop(AT_BARRIER); }

void emulate_warp(Instruction instruction, Operands *operands) {
    fibers[running.thread].instruction = instruction;
    fibers[running.thread].operands = operands;
    stop(AT_INSTRUCTION);
}

void emulate_copy(void *shared, const void *global, int bytes) {
    Fiber *self = &fibers[running.thread];
    if (((uintptr_t)shared | (uintptr_t)global) % bytes)
        fail("a misaligned copy");
    if (self->issued - self->landed == MOST_COPIES)
        fail("too many copies in flight");
    memset(shared, POISON, bytes);
    self->copies[self->issued++ % MOST_COPIES] = (Copy){shared, global, bytes, self->group};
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

// Runs a warp until each lane is at a barrier or done. Returns whether any is at a barrier.
static bool run_warp(int first, bool backwards) {
    for (Fiber *lanes = fibers + first;;) {
        Operands *operands[LANES];
        int in_state[DONE + 1] = {0};
        for (int i = 0; i < LANES; i++) {
            int lane = backwards ? LANES - 1 - i : i;
            if (lanes[lane].state != DONE)
                resume(first + lane);
            in_state[lanes[lane].state]++;
            operands[lane] = lanes[lane].operands;
        }
        if (!in_state[AT_INSTRUCTION])
            return in_state[AT_BARRIER];
        for (int lane = 0; lane < LANES; lane++) {
            if (lanes[lane].state != AT_INSTRUCTION || lanes[lane].instruction != lanes[0].instruction)
                fail("a warp's instruction that not all lanes reached");
        }
        if (!execute(lanes[0].instruction, operands))
            fail("an instruction with bad operands");
    }
}

static void run_block(int shared_bytes, bool backwards) {
    memset(running.shared, POISON, shared_bytes);
    for (int thread = 0; thread < running.threads; thread++)
        fibers[thread].state = READY;
    for (bool waiting = true; waiting;) {
        waiting = false;
        for (int first = 0; first < running.threads; first += LANES)
            waiting |= run_warp(backwards ? running.threads - LANES - first : first, backwards);
    }
}

// Shared memory ends as near to a guard as its alignment allows. The gap is poisoned, and checked afterwards.
static void run_grid(int shared_bytes) {
    static uint8_t *room;
    static unsigned blocks_run;
    if (!room) {
        room = mmap(0, SHARED_ROOM + GUARD_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (room == MAP_FAILED || mprotect(room, SHARED_ROOM, PROT_READ | PROT_WRITE))
            fail("no room for shared memory");
    }
    int padded = (shared_bytes + SHARED_ALIGNMENT - 1) / SHARED_ALIGNMENT * SHARED_ALIGNMENT, *block = running.block;
    running.shared = room + SHARED_ROOM - padded;
    for (block[2] = 0; block[2] < running.grid[2]; block[2]++) {
        for (block[1] = 0; block[1] < running.grid[1]; block[1]++) {
            for (block[0] = 0; block[0] < running.grid[0]; block[0]++) {
                run_block(padded, blocks_run++ % 2);
                for (int at = shared_bytes; at < padded; at++) {
                    if (running.shared[at] != POISON)
                        fail("an access out of bounds");
                }
            }
        }
    }
}

const char *emulate(void *function, const void *values, const unsigned *grid, int threads, int shared_bytes) {
    static const int signals[] = {SIGSEGV, SIGBUS, SIGILL, SIGTRAP};
    enum { SIGNALS = sizeof signals / sizeof *signals };
    static struct sigaction before[SIGNALS];
    if (threads < LANES || threads > MOST_THREADS || threads % LANES || shared_bytes > SHARED_ROOM)
        return "a block of a shape that no GPU takes";
    kernel = function, arguments = values, failure = 0;
    running = (Running){.threads = threads, .grid = {grid[0], grid[1], grid[2]}};
    for (int i = 0; i < SIGNALS; i++)
        sigaction(signals[i], &(struct sigaction){.sa_handler = on_signal}, &before[i]);
    if (!sigsetjmp(escape, 1))
        run_grid(shared_bytes);
    for (int i = 0; i < SIGNALS; i++)
        sigaction(signals[i], &before[i], 0);
    for (int thread = 0; failure && thread < MOST_THREADS; thread++)
        fibers[thread].started = false;
    return failure;
}

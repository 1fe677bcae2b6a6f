// The CPU engine as a program, for an emulator to run. It shares a file with tests/native/cpu/qemu.py, which holds the
// ops and all that they point to. Without arguments it prints the CPU's features.
#include "cpu/engine.h"
#include "cpu/probe.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE = 4096 };

// FILE ADDRESS THREADS PREFETCH OPS COUNT BATCH FORBIDDEN_PAGE...
int main(int count, char **arguments) {
    if (count == 1)
        return printf("%d\n", mx_features()) < 0;
#define NUMBER(i) strtoull(arguments[i], NULL, 10)
    int file = open(arguments[1], O_RDWR);
    void *wanted = (void *)NUMBER(2);
    if (mmap(wanted, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) != wanted)
        return 1;
    for (int i = 8; i < count; i++) {
        if (mprotect((void *)NUMBER(i), PAGE, PROT_NONE))
            return 1;
    }
    mx_engine *engine = mx_engine_open(NUMBER(3), NUMBER(4), 4);
    // Each byte that comes in asks for one batch, and goes back when it is done.
    for (char request; engine && read(STDIN_FILENO, &request, 1) == 1;) {
        if (!mx_engine_run(engine, (void *)NUMBER(5), NUMBER(6), (void *)NUMBER(7)) ||
            write(STDOUT_FILENO, &request, 1) != 1)
            return 1;
    }
    return !engine;
}

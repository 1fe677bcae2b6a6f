// The only C that differs between operating systems. system/libraries.py lists what it may call on Windows.
#include "system.h"

#include <errno.h>
#include <stdlib.h>

enum {
    ALIGNMENT = 64,
    STACK_BYTES = 8 << 20, // macOS would give a thread 512 kB.
};

#if defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#include <io.h>
#include <malloc.h>
#include <windows.h>

void *mx_allocate_aligned(size_t bytes) { return _aligned_malloc(bytes, ALIGNMENT); }
void mx_free_aligned(void *memory) { _aligned_free(memory); }

void mx_fetch_pages(const void *bytes, size_t size) {
    PrefetchVirtualMemory(GetCurrentProcess(), 1, &(WIN32_MEMORY_RANGE_ENTRY){(void *)bytes, size}, 0);
}

double mx_seconds(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return (double)ticks.QuadPart / rate.QuadPart;
}

void mx_yield(void) { SwitchToThread(); }

struct mx_thread {
    HANDLE handle;
    void (*run)(void *), *argument;
};

static DWORD WINAPI enter(void *thread) {
    ((mx_thread *)thread)->run(((mx_thread *)thread)->argument);
    return 0;
}

// Before Windows 11 a process stays in one group of at most 64 processors, unless it moves its threads.
static void choose_group(HANDLE thread, double place) {
    const WORD groups = GetActiveProcessorGroupCount();
    DWORD_PTR allowed, whole;
    GROUP_AFFINITY own;
    if (groups < 2 || !GetProcessAffinityMask(GetCurrentProcess(), &allowed, &whole) || allowed != whole ||
        !GetThreadGroupAffinity(GetCurrentThread(), &own))
        return;
    DWORD index = place * GetActiveProcessorCount(ALL_PROCESSOR_GROUPS), count;
    WORD group = own.Group;
    for (; index >= (count = GetActiveProcessorCount(group)); group = (group + 1) % groups)
        index -= count;
    SetThreadGroupAffinity(thread, &(GROUP_AFFINITY){.Mask = ~(KAFFINITY)0 >> (64 - count), .Group = group}, NULL);
}

mx_thread *mx_start_thread(void (*run)(void *), void *argument, double place) {
    mx_thread *thread = malloc(sizeof *thread);
    if (!thread)
        return NULL;
    *thread = (mx_thread){.run = run, .argument = argument};
    if (!(thread->handle = CreateThread(NULL, STACK_BYTES, enter, thread, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL))) {
        free(thread);
        return NULL;
    }
    choose_group(thread->handle, place);
    return thread;
}

void mx_join_thread(mx_thread *thread) {
    WaitForSingleObject(thread->handle, INFINITE);
    CloseHandle(thread->handle);
    free(thread);
}

struct mx_monitor {
    SRWLOCK lock;
    CONDITION_VARIABLE conditions[2];
};

mx_monitor *mx_monitor_open(void) { return calloc(1, sizeof(mx_monitor)); } // Both kinds start as zeros.
void mx_monitor_close(mx_monitor *monitor) { free(monitor); }
void mx_lock(mx_monitor *monitor) { AcquireSRWLockExclusive(&monitor->lock); }
void mx_unlock(mx_monitor *monitor) { ReleaseSRWLockExclusive(&monitor->lock); }
void mx_wake_one(mx_monitor *monitor, int condition) { WakeConditionVariable(&monitor->conditions[condition]); }
void mx_wake_all(mx_monitor *monitor, int condition) { WakeAllConditionVariable(&monitor->conditions[condition]); }

void mx_wait(mx_monitor *monitor, int condition) {
    SleepConditionVariableSRW(&monitor->conditions[condition], &monitor->lock, INFINITE, 0);
}

// Each read has its own event, since the file's would be set by whichever read ends first.
int64_t mx_read_at(int file, void *to, size_t size, int64_t offset) {
    const HANDLE handle = (HANDLE)_get_osfhandle(file);
    OVERLAPPED request = {
        .Offset = offset, .OffsetHigh = offset >> 32, .hEvent = CreateEventW(NULL, TRUE, FALSE, NULL)};
    if (!request.hEvent)
        return -ENOMEM;
    DWORD count = 0;
    const bool is_begun =
        ReadFile(handle, to, size < 1 << 30 ? size : 1 << 30, NULL, &request) || GetLastError() == ERROR_IO_PENDING;
    const bool is_done = is_begun && GetOverlappedResult(handle, &request, &count, TRUE);
    const int64_t result = is_done ? (int64_t)count : GetLastError() == ERROR_HANDLE_EOF ? 0 : -EIO;
    CloseHandle(request.hEvent);
    return result;
}

void mx_evict(int file, int64_t offset, size_t size) { (void)file, (void)offset, (void)size; }

bool mx_system_has(mx_system_feature feature) {
    enum { DOTPROD = 43, I8MM = 66 }; // newer than the headers
    return feature != MX_SYSTEM_LAZY_AVX512 && IsProcessorFeaturePresent(feature == MX_SYSTEM_I8MM ? I8MM : DOTPROD);
}
#else
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

void *mx_allocate_aligned(size_t bytes) {
    void *memory;
    return posix_memalign(&memory, ALIGNMENT, bytes) ? NULL : memory;
}

void mx_free_aligned(void *memory) { free(memory); }

void mx_fetch_pages(const void *bytes, size_t size) {
    size_t lead = (uintptr_t)bytes % (uintptr_t)sysconf(_SC_PAGESIZE);
    void *page = (void *)((uintptr_t)bytes - lead);
#if defined(__linux__)
    enum { POPULATE_READ = 22 }; // Linux 5.14, which is newer than the headers
    if (!madvise(page, lead + size, POPULATE_READ))
        return;
#endif
    madvise(page, lead + size, MADV_WILLNEED);
}

double mx_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

void mx_yield(void) { sched_yield(); }

struct mx_thread {
    pthread_t handle;
    void (*run)(void *), *argument;
};

static void *enter(void *thread) {
    ((mx_thread *)thread)->run(((mx_thread *)thread)->argument);
    return NULL;
}

mx_thread *mx_start_thread(void (*run)(void *), void *argument, double place) {
    (void)place;
    mx_thread *thread = malloc(sizeof *thread);
    pthread_attr_t attributes;
    if (!thread || pthread_attr_init(&attributes)) {
        free(thread);
        return NULL;
    }
    *thread = (mx_thread){.run = run, .argument = argument};
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
#if defined(__APPLE__)
    // A thread cannot be tied to a core there. Its class of service is what draws it to the performance cores.
    pthread_attr_set_qos_class_np(&attributes, QOS_CLASS_USER_INITIATED, 0);
#endif
    const int error = pthread_create(&thread->handle, &attributes, enter, thread);
    pthread_attr_destroy(&attributes);
    if (!error)
        return thread;
    free(thread);
    return NULL;
}

void mx_join_thread(mx_thread *thread) {
    pthread_join(thread->handle, NULL);
    free(thread);
}

struct mx_monitor {
    pthread_mutex_t lock;
    pthread_cond_t conditions[2];
};

mx_monitor *mx_monitor_open(void) {
    mx_monitor *monitor = malloc(sizeof *monitor);
    if (monitor)
        *monitor = (mx_monitor){PTHREAD_MUTEX_INITIALIZER, {PTHREAD_COND_INITIALIZER, PTHREAD_COND_INITIALIZER}};
    return monitor;
}

void mx_monitor_close(mx_monitor *monitor) {
    pthread_cond_destroy(&monitor->conditions[0]);
    pthread_cond_destroy(&monitor->conditions[1]);
    pthread_mutex_destroy(&monitor->lock);
    free(monitor);
}

void mx_lock(mx_monitor *monitor) { pthread_mutex_lock(&monitor->lock); }
void mx_unlock(mx_monitor *monitor) { pthread_mutex_unlock(&monitor->lock); }
void mx_wait(mx_monitor *monitor, int condition) { pthread_cond_wait(&monitor->conditions[condition], &monitor->lock); }
void mx_wake_one(mx_monitor *monitor, int condition) { pthread_cond_signal(&monitor->conditions[condition]); }
void mx_wake_all(mx_monitor *monitor, int condition) { pthread_cond_broadcast(&monitor->conditions[condition]); }

int64_t mx_read_at(int file, void *to, size_t size, int64_t offset) {
    ssize_t count;
    do // macOS refuses to read more than INT_MAX bytes.
        count = pread(file, to, size < 1 << 30 ? size : 1 << 30, offset);
    while (count < 0 && errno == EINTR);
    return count < 0 ? -errno : count;
}

#if defined(__APPLE__)
int sysctlbyname(const char *name, void *value, size_t *size, void *new_value, size_t new_size);

void mx_evict(int file, int64_t offset, size_t size) { (void)file, (void)offset, (void)size; } // F_NOCACHE is set.

bool mx_system_has(mx_system_feature feature) {
    if (feature == MX_SYSTEM_DOTPROD) // Every Apple CPU that runs macOS has it, and older systems have no name for it.
        return true;
    int value = 0;
    size_t size = sizeof value;
    const char *name = feature == MX_SYSTEM_I8MM ? "hw.optional.arm.FEAT_I8MM" : "hw.optional.avx512f";
    return !sysctlbyname(name, &value, &size, NULL, 0) && value;
}
#else
#include <sys/auxv.h>

void mx_evict(int file, int64_t offset, size_t size) { posix_fadvise(file, offset, size, POSIX_FADV_DONTNEED); }

bool mx_system_has(mx_system_feature feature) {
    enum { SECOND_CAPABILITIES = 26, DOTPROD = 1 << 20, I8MM = 1 << 13 }; // newer than the headers
    if (feature == MX_SYSTEM_LAZY_AVX512)
        return false;
    return feature == MX_SYSTEM_I8MM ? getauxval(SECOND_CAPABILITIES) & I8MM : getauxval(AT_HWCAP) & DOTPROD;
}
#endif
#endif

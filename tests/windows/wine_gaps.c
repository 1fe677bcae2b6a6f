// What Wine 8 lacks and Windows has. mxtile itself calls none of these: Rust's libraries and zig.exe do.
#include <stddef.h>
#include <stdint.h>

#if defined(RANDOM)
uint8_t SystemFunction036(void *to, uint32_t size);

int ProcessPrng(void *to, size_t size) { return SystemFunction036(to, size); }
#else
typedef uint32_t status;
status NtLockFile(void *file, void *event, void *routine, void *context, void *result, void *offset, void *count,
                  void *key, uint8_t at_once, uint8_t is_exclusive);
status NtSetInformationFile(void *file, void *result, void *information, uint32_t size, int kind);

// Wine refuses a lock that asks for its result.
status lock_file(void *file, void *event, void *routine, void *context, void *result, void *offset, void *count,
                 void *key, uint8_t at_once, uint8_t is_exclusive) {
    (void)result, (void)key;
    return NtLockFile(file, event, routine, context, NULL, offset, count, NULL, at_once, is_exclusive);
}

// Refuses the newer ways to delete and rename as a FAT volume does, so that the caller takes the older.
status set_information(void *file, void *result, void *information, uint32_t size, int kind) {
    const status INVALID_PARAMETER = 0xc000000d;
    return kind == 64 || kind == 65 ? INVALID_PARAMETER : NtSetInformationFile(file, result, information, size, kind);
}
#endif

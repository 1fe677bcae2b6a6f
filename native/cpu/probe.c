#include "probe.h"
#include "system.h"

#define BIT(n) (1u << (n))

static bool has_all(uint64_t found, uint64_t wanted) { return (found & wanted) == wanted; }

static const uint32_t FMA = BIT(12), MOVBE = BIT(22), OSXSAVE = BIT(27), AVX = BIT(28), F16C = BIT(29); // basic_c
static const uint32_t LZCNT = BIT(5);                                                                   // extended_c
static const uint32_t BMI = BIT(3), AVX2 = BIT(5), BMI2 = BIT(8);                                       // structured_b
static const uint32_t AVX512_F_DQ_CD_BW_VL = BIT(16) | BIT(17) | BIT(28) | BIT(30) | BIT(31);
static const uint32_t VBMI = BIT(1), VNNI = BIT(11);   // structured_c
static const uint32_t AVXVNNI = BIT(4), BF16 = BIT(5); // structured_1_a
static const uint32_t XMM_AND_YMM = 0x06, MASKS_AND_ZMM = 0xe0;

int mx_x86_features(mx_x86_report cpu) {
    if (!has_all(cpu.basic_c, FMA | MOVBE | OSXSAVE | AVX | F16C) || !has_all(cpu.extended_c, LZCNT) ||
        !has_all(cpu.structured_b, BMI | AVX2 | BMI2) || !has_all(cpu.saved_state, XMM_AND_YMM))
        return 0;
    int found = MX_HAS_AVX2 | has_all(cpu.structured_1_a, AVXVNNI) * MX_HAS_AVXVNNI;
    if (!has_all(cpu.structured_b, AVX512_F_DQ_CD_BW_VL) || !has_all(cpu.saved_state, MASKS_AND_ZMM))
        return found;
    return found | MX_HAS_AVX512 | has_all(cpu.structured_c, VNNI) * MX_HAS_AVX512VNNI |
           has_all(cpu.structured_c, VBMI) * MX_HAS_AVX512VBMI | has_all(cpu.structured_1_a, BF16) * MX_HAS_AVX512BF16;
}

#if defined(__x86_64__)
#include <cpuid.h>

int mx_features(void) {
    mx_x86_report cpu = {0};
    unsigned last_subleaf = 0, a, b, c, d;
    __get_cpuid(1, &a, &b, &cpu.basic_c, &d);
    __get_cpuid(0x80000001, &a, &b, &cpu.extended_c, &d);
    __get_cpuid_count(7, 0, &last_subleaf, &cpu.structured_b, &cpu.structured_c, &d);
    if (last_subleaf >= 1)
        __get_cpuid_count(7, 1, &cpu.structured_1_a, &b, &c, &d);
    if (has_all(cpu.basic_c, OSXSAVE))
        __asm__ volatile("xgetbv" : "=a"(cpu.saved_state), "=d"(d) : "c"(0));
    if (mx_system_has(MX_SYSTEM_LAZY_AVX512)) // macOS starts saving those registers when a thread first uses them.
        cpu.saved_state |= MASKS_AND_ZMM;
    return mx_x86_features(cpu);
}
#elif defined(__aarch64__)
int mx_features(void) {
    return mx_system_has(MX_SYSTEM_DOTPROD) * MX_HAS_DOTPROD | mx_system_has(MX_SYSTEM_I8MM) * MX_HAS_I8MM;
}
#else
int mx_features(void) { return 0; }
#endif

int mx_amd_family(void) {
#if defined(__x86_64__)
    unsigned a = 0, maker = 0, b, c, d;
    __get_cpuid(0, &a, &maker, &c, &d);
    if (maker == signature_AMD_ebx && __get_cpuid(1, &a, &b, &c, &d))
        return (a >> 8 & 0xf) + (a >> 20 & 0xff); // the base family and its extension
#endif
    return 0;
}

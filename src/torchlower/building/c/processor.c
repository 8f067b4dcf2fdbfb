/* Whether this processor has the instructions that the kernels use. This code itself uses none of them. */

#if defined(__x86_64__)
#include <cpuid.h>

typedef struct {
    const char *name;
    unsigned leaf, subleaf, word, bit; /* where CPUID tells, with the words in the order EAX, EBX, ECX, EDX */
    unsigned saved;                    /* the registers that the operating system must save, as bits of XCR0 */
} feature;

static bool has(const feature *wanted) {
    unsigned words[4], saved = 0, high;
    if (__get_cpuid(1, words, words + 1, words + 2, words + 3) && words[2] & bit_OSXSAVE)
        __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
    return (saved & wanted->saved) == wanted->saved &&
           __get_cpuid_count(wanted->leaf, wanted->subleaf, words, words + 1, words + 2, words + 3) &&
           words[wanted->word] >> wanted->bit & 1;
}
#else
#include <sys/auxv.h>

typedef struct {
    const char *name;
    unsigned bit; /* of the hardware capabilities */
} feature;

static bool has(const feature *wanted) { return getauxval(AT_HWCAP) >> wanted->bit & 1; }
#endif

int64_t allow_matrix_unit(void) INTERNAL(allow_matrix_unit);

static torchlower_status check_processor(torchlower_error *error) {
    static const feature needed[] = {FEATURES};
    char missing[512] = "";
    for (int at = 0; at < COUNT(needed); at++)
        if (!has(needed + at)) strcat(strcat(missing, *missing ? ", " : ""), needed[at].name);
    if (*missing)
        return fail(error, TORCHLOWER_UNSUPPORTED_CPU,
                    "this processor lacks %s, which the model was built to use; build it again for an older cpu",
                    missing);
    if (USES_MATRIX_UNIT && !allow_matrix_unit())
        return fail(error, TORCHLOWER_UNSUPPORTED_CPU, "the operating system does not let this process use AMX");
    return TORCHLOWER_OK;
}

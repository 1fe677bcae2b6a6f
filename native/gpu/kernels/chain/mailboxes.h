// Results pass between a chain's blocks through mailboxes in global memory, with no barrier: a reader asks again until
// each word that it needs is there. A mailbox is written once in a launch, and a word is empty while its bits are 0.
#pragma once
#include "../weights/shares.h"

#define NO_VALUE (-0.0f) // stands for 0, and for what lies beyond the end of a row

// Of each 32 numbers, the even fours lie before the odd ones. A warp's loads then take whole sectors of the L2 cache,
// whichever columns its format's shares have.
INLINE unsigned mailbox_place(unsigned index) { return (index & ~28u) | (index & 4) << 2 | (index >> 1 & 12); }

INLINE void post(float *word, float value, bool is_wanted) {
    post_word(word, bits_of(value) ? bits_of(value) : bits_of(NO_VALUE), is_wanted);
}

INLINE float peek(const float *mailbox, int index) { return peek_word(mailbox + mailbox_place(index)); }

// Writes a result to each place that is not null.
INLINE void deliver(float *mailbox, float *out, int index, float value) {
    post(mailbox + mailbox_place(index), value, mailbox);
    if (out)
        out[index] = value;
}

INLINE bool is_empty(float value) { return !bits_of(value); }

INLINE bool lacks_any(Share share) {
    const Words least = __builtin_elementwise_min((Words)share.first, (Words)share.second);
    return !__builtin_reduce_min(least);
}

// Waits for a word, of which `seen` is an earlier look.
INLINE float collect(const float *word, float seen) {
    for (; is_empty(seen); seen = peek_word(word))
        idle();
    return seen;
}

// Looks at four numbers, of which the first `count` exist.
INLINE Quad peek_some(const float *mailbox, int index, int count) {
    Quad values;
    UNROLL
    for (int i = 0; i < 4; i++)
        values[i] = i < count ? peek(mailbox, index + i) : NO_VALUE;
    return values;
}

// Rounds a run of an i-quant by trying every entry of its codebook.
//
// Under the scale s, an entry g costs X - 2 s P + s s Q, where X, P and Q are the sums of cost x value x value, of
// cost x |value| x g, and of cost x g x g. Only P depends on both the row and the entry, and it serves every scale.
#include "stock.h"

enum {
    SCALES = 6,     // that are tried for each run
    SIGNED = 8,     // weights whose signs have one parity
    MOST_HALF = 15, // of an odd factor
    INDEX_MASK = MX_MAX_ENTRIES - 1,
    SIGN_CODE = 128,
};

// Q for each entry.
static void weigh_entries(const MxCodebook *book, const float *costs, float *squares) {
    for (int entry = 0; entry < book->entries; entry += LANES) {
        Floats sum = 0;
        for (int at = 0; at < book->group; at++)
            sum += load(book->squares + at * book->entries + entry) * costs[at];
        store(squares + entry, sum);
    }
}

// offset - P, as the sum of a term for each half of an entry.
typedef Floats Terms[2][MX_MAX_HALVES];

static inline void tabulate(const MxCodebook *book, int width, const Floats *pulls, Floats offset, Terms terms) {
    for (int half = 0; half < book->halves; half++) {
        Floats low = offset, high = 0;
        for (int at = 0; at < width; at++) {
            const float level = book->half_levels[half * width + at];
            low -= pulls[at] * level, high -= pulls[width + at] * level;
        }
        terms[0][half] = low, terms[1][half] = high;
    }
}

// The offset X / 2s keeps the costs from being negative, so that they sort as their bits do.
static Floats group_terms(const MxCodebook *book, const Floats *values, const Floats *pulls, Floats scale,
                          Terms terms) {
    Floats offset = 0;
    for (int at = 0; at < book->group; at++)
        offset += magnitude(values[at] * pulls[at]);
    offset *= inverse(2 * scale);
    if (book->group == 4)
        tabulate(book, 2, pulls, offset, terms);
    else
        tabulate(book, 4, pulls, offset, terms);
    return offset;
}

static inline Floats entry_term(const MxCodebook *book, Terms terms, int entry) {
    return terms[0][book->entry_halves[2 * entry]] + terms[1][book->entry_halves[2 * entry + 1]];
}

// Gives SIGNED weights' pulls, cost x |value|. Where the signs' parity is wrong, the weakest pull is negated: its
// weight takes the wrong sign. With `rank` 1 the second weakest is.
static void pulls_of(const MxCodebook *book, const Floats *values, const float *costs, int rank, Floats *pulls) {
    Ints odd = 0, keys[SIGNED], weakest = -1;
    for (int at = 0; at < SIGNED; at++) {
        pulls[at] = magnitude(values[at]) * costs[at];
        keys[at] = (bits(pulls[at]) & -SIGNED) | at, odd ^= bits(values[at]);
    }
    if (!book->even_signs)
        return;
    for (; rank >= 0; rank--) {
        Ints next = FLOAT_MAGNITUDE_MASK;
        for (int at = 0; at < SIGNED; at++)
            next = pick(keys[at] > weakest, least(next, keys[at]), next);
        weakest = next;
    }
    for (int at = 0; at < SIGNED; at++)
        pulls[at] = floats(bits(pulls[at]) ^ (odd & (keys[at] == weakest) & ~FLOAT_MAGNITUDE_MASK));
}

// The scale that suits the run best, leaving aside the feedback inside it.
static Floats choose_scale(const MxCodebook *book, const Run *run, const float *squares, Floats unit, Floats usual) {
    const Floats first = whole((usual * inverse(unit) - SCALES) / 2, 0, MOST_HALF + 1 - SCALES);
    Floats halved[SCALES], losses[SCALES] = {0}, pulls[SIGNED];
    for (int k = 0; k < SCALES; k++)
        halved[k] = unit * (first + (k + 0.5f));
    for (int start = 0; start < run->count; start += book->group, squares += book->entries) {
        if (start % SIGNED == 0)
            pulls_of(book, run->wanted + start, run->costs + start, 0, pulls);
        Terms terms;
        const Floats offset = group_terms(book, run->wanted + start, pulls + start % SIGNED, 2 * halved[0], terms);
        Ints cheapest[SCALES];
        for (int k = 0; k < SCALES; k++)
            cheapest[k] = FLOAT_MAGNITUDE_MASK;
        for (int entry = 0; entry < book->entries; entry++) {
            const Floats term = entry_term(book, terms, entry);
            for (int k = 0; k < SCALES; k++)
                cheapest[k] = least(cheapest[k], bits(halved[k] * squares[entry] + term));
        }
        for (int k = 0; k < SCALES; k++)
            losses[k] += halved[k] * (floats(cheapest[k]) - offset);
    }
    for (int k = 1; k < SCALES; k++) {
        const Ints better = losses[k] < losses[0];
        losses[0] = either(better, losses[k], losses[0]), halved[0] = either(better, halved[k], halved[0]);
    }
    return 2 * halved[0];
}

// The best entry's cost over 2s, with its index in the lowest bits.
static Ints best_entry(const MxCodebook *book, const Floats *values, const Floats *pulls, const float *squares,
                       Floats scale) {
    Terms terms;
    group_terms(book, values, pulls, scale, terms);
    Ints best = FLOAT_MAGNITUDE_MASK, index = 0;
    for (int entry = 0; entry < book->entries; entry++, index += 1)
        best = least(best, (bits(scale / 2 * squares[entry] + entry_term(book, terms, entry)) & ~INDEX_MASK) | index);
    return best;
}

// Rounds SIGNED weights from `start` towards `targets`.
static void round_signed(const MxCodebook *book, const Run *run, int start, const Floats *targets, const float *squares,
                         Rounded *best) {
    const int groups = SIGNED / book->group, width = book->group / 2;
    Ints indices[2] = {0}, signs[SIGNED] = {0};
    Floats least_loss = 0;
    for (int rank = 0; rank <= book->even_signs; rank++) {
        Floats pulls[SIGNED], loss = 0;
        Ints found[2];
        pulls_of(book, targets, run->costs + start, rank, pulls);
        for (int g = 0, at = 0; g < groups; g++, at += book->group)
            loss += floats(
                found[g] = best_entry(book, targets + at, pulls + at, squares + g * book->entries, best->line.scale));
        const Ints better = rank ? loss < least_loss : (Ints)-1;
        least_loss = loss;
        for (int g = 0; g < groups; g++)
            indices[g] = pick(better, found[g] & (book->entries - 1), indices[g]);
        for (int at = 0; at < SIGNED; at++)
            signs[at] = pick(better, (bits(targets[at]) ^ bits(pulls[at])) >> FLOAT_SIGN_SHIFT, signs[at]);
    }
    for (int at = 0; at < SIGNED; at++) {
        const Ints index = indices[at / book->group];
        const int place = at % book->group, side = place / width, within = place % width;
        Floats level;
        for (int lane = 0; lane < LANES; lane++)
            level[lane] = book->half_levels[book->entry_halves[2 * index[lane] + side] * width + within];
        best->values[start + at] = either(signs[at], -level, level) * best->line.scale;
        const Ints part = place == 0 ? index % SIGN_CODE : place == 1 ? index / SIGN_CODE : (Ints)0;
        best->codes[start + at] = part | (signs[at] & SIGN_CODE);
    }
}

void mx_choose_entries(const MxCodebook *book, const Run *run, const Floats *block_scale, const Floats *usual,
                       Rounded *best) {
    float squares[MX_MAX_BLOCK / 4 * MX_MAX_ENTRIES];
    for (int start = 0; start < run->count; start += book->group)
        weigh_entries(book, run->costs + start, squares + start / book->group * book->entries);
    best->line = (Line){choose_scale(book, run, squares, *block_scale, *usual), 0};
    Floats errors[MX_MAX_BLOCK];
    for (int start = 0; start < run->count; start += SIGNED) {
        Floats targets[SIGNED];
        for (int column = start; column < start + SIGNED; column++) { // As if each met its target.
            errors[column] = -fed_forward(run, 0, errors, column, column);
            targets[column - start] = run->wanted[column] - errors[column];
        }
        round_signed(book, run, start, targets, squares + start / book->group * book->entries, best);
        for (int column = start; column < start + SIGNED; column++)
            errors[column] = run->wanted[column] - best->values[column];
    }
}

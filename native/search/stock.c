// Rounding to llama.cpp's types with error feedback. A super-block's F16 numbers are chosen first. Each run then tries
// many multiples of them on the values that the feedback asks for, and the best few again with the feedback inside it.
#include "stock.h"

#define INLINE static inline __attribute__((always_inline))

static const MxGrid HALF = {.mantissa_bits = 10, .smallest_normal = 0x1p-14f, .largest = 65504};

typedef enum { EVEN, WITH_MINIMUM, UNEVEN } Kind;

typedef struct {
    Floats size, centre;
} Extent;

static Extent extent_of(const MxStock *type, const Floats *values, const float *costs) {
    Floats low = values[0], high = values[0], squares = 0;
    float total = 0;
    for (int column = 0; column < type->run; column++) {
        const Floats value = values[column];
        low = either(value < low, value, low), high = either(value > high, value, high);
        squares += value * value * costs[column], total += costs[column];
    }
    if (type->has_minimum) {
        if (type->block > type->run) // A K-quant's minimum is never above 0.
            low = either(low < 0, low, 0);
        return (Extent){high - low, (high + low) / 2};
    }
    const Floats peak = either(high > -low, high, low);
    if (!type->codebook)
        return (Extent){peak, 0};
    return (Extent){__builtin_elementwise_sqrt(magnitude(peak) * __builtin_elementwise_sqrt(squares / total)), 0};
}

// The F16 numbers under which the super-block's most demanding runs get the largest factors.
static Line super_block(const MxStock *type, const MxPatch *patch, int row, int first) {
    Floats widest = 0, deepest = 0;
    for (int start = first; start < first + type->block; start += type->run) {
        Floats values[MX_MAX_BLOCK];
        for (int column = 0; column < type->run; column++) {
            const size_t at = (start + column) * patch->stride + row;
            values[column] = load(patch->weights + at) + load(patch->offsets + at) + load(patch->carried + at);
        }
        const Extent extent = extent_of(type, values, patch->column_costs + start);
        const Floats scale = extent.size / type->usual_reach, minimum = extent.centre - scale * (type->highest / 2);
        widest = either(magnitude(scale) > magnitude(widest), scale, widest);
        deepest = either(minimum < deepest, minimum, deepest);
    }
    const float extreme = type->least_factor < 0 ? type->least_factor : type->most_factor;
    return (Line){nearest_element(&HALF, widest / extreme), nearest_element(&HALF, deepest / extreme)};
}

// The nearest scale or minimum that can be stored, given the super-block's `unit` of it.
INLINE Floats storable(const MxStock *type, Floats unit, Floats wanted) {
    if (type->block == type->run)
        return nearest_element(&HALF, wanted);
    return unit * whole(wanted * inverse(unit), type->least_factor, type->most_factor);
}

INLINE Floats nearest_level(const MxStock *type, Kind kind, Floats steps) {
    if (kind != UNEVEN)
        return whole(steps, type->lowest, type->highest);
    Floats level = type->lowest;
#pragma unroll
    for (int at = 1; at < MX_MAX_LEVELS; at++)
        level = either(steps > (type->levels[at - 1] + type->levels[at]) / 2, type->levels[at], level);
    return level;
}

INLINE Floats above(Kind kind, Floats value, Line line) { return kind == WITH_MINIMUM ? value - line.minimum : value; }

// The best line so far among those that were tried in one of the TOGETHER places.
typedef struct {
    Line line;
    Floats loss;
} Finalist;

INLINE void screen(const MxStock *type, Kind kind, const Run *run, const Line *lines, Finalist *finalists) {
    for (int k = 0; k < TOGETHER; k++) {
        const Line line = lines[k];
        const Floats per_step = inverse(line.scale);
        Floats loss = 0;
        for (int column = 0; column < type->run; column++) {
            const Floats value = above(kind, run->wanted[column], line);
            const Floats error = value - line.scale * nearest_level(type, kind, value * per_step);
            loss += error * run->costs[column] * error;
        }
        Finalist *kept = finalists + k;
        const Ints better = loss < kept->loss;
        *kept =
            (Finalist){{either(better, line.scale, kept->line.scale), either(better, line.minimum, kept->line.minimum)},
                       either(better, loss, kept->loss)};
    }
}

// The line that fits best by least squares, while each weight keeps the level that it has under `line`.
INLINE Line refit(const MxStock *type, Kind kind, const Run *run, Line block, Line line) {
    const Floats per_step = inverse(line.scale);
    Floats levels = 0, values = 0, squares = 0, products = 0;
    float total = 0;
    for (int column = 0; column < type->run; column++) {
        const Floats value = run->wanted[column],
                     level = nearest_level(type, kind, above(kind, value, line) * per_step);
        const Floats weighted = level * run->costs[column];
        levels += weighted, squares += weighted * level, products += weighted * value;
        values += value * run->costs[column], total += run->costs[column];
    }
    if (kind != WITH_MINIMUM)
        return (Line){storable(type, block.scale, products * inverse(squares)), 0};
    const Floats slope = (products - levels * values / total) * inverse(squares - levels * levels / total);
    const Floats scale = storable(type, block.scale, slope);
    return (Line){scale, storable(type, block.minimum, (values - scale * levels) / total)};
}

// Rounds the run under each finalist with its feedback, and keeps the best.
INLINE void decide(const MxStock *type, Kind kind, const Run *run, const Finalist *finalists, Rounded *best) {
    Floats errors[MX_MAX_BLOCK][TOGETHER], levels[MX_MAX_BLOCK][TOGETHER], per_step[TOGETHER], losses[TOGETHER] = {0};
    for (int k = 0; k < TOGETHER; k++)
        per_step[k] = inverse(finalists[k].line.scale);
    for (int column = 0; column < type->run; column++) {
        Floats fed[TOGETHER] = {0};
        for (int earlier = 0; run->stride && earlier < column; earlier++) {
            for (int k = 0; k < TOGETHER; k++)
                fed[k] += errors[earlier][k] * run->feedback[earlier * run->stride + column];
        }
        for (int k = 0; k < TOGETHER; k++) {
            const Floats value = above(kind, run->wanted[column], finalists[k].line);
            levels[column][k] = nearest_level(type, kind, (value + fed[k]) * per_step[k]);
            errors[column][k] = value - levels[column][k] * finalists[k].line.scale;
            losses[k] += (errors[column][k] + fed[k]) * (errors[column][k] + fed[k]) * run->costs[column];
        }
    }
    Line line = finalists[0].line;
    Ints wins[TOGETHER];
    for (int k = 1; k < TOGETHER; k++) {
        losses[0] = either(wins[k] = losses[k] < losses[0], losses[k], losses[0]);
        line = (Line){either(wins[k], finalists[k].line.scale, line.scale),
                      either(wins[k], finalists[k].line.minimum, line.minimum)};
    }
    best->line = line;
    for (int column = 0; column < type->run; column++) {
        Floats level = levels[column][0];
        for (int k = 1; k < TOGETHER; k++)
            level = either(wins[k], levels[column][k], level);
        best->values[column] = level * line.scale + line.minimum;
        best->codes[column] = kind == UNEVEN ? 0 : __builtin_convertvector(level - type->lowest, Ints);
        for (int at = 1; kind == UNEVEN && at < MX_MAX_LEVELS; at++)
            best->codes[column] -= level >= type->levels[at];
    }
}

INLINE void choose_levels(const MxStock *type, Kind kind, const Run *run, Line block, Extent extent, Rounded *best) {
    Finalist finalists[TOGETHER];
    Line lines[TOGETHER];
    for (int k = 0; k < TOGETHER; k++)
        finalists[k] = (Finalist){.loss = __builtin_inff()};
    for (int first = 0; first < type->tries; first += TOGETHER) {
        for (int k = 0; k < TOGETHER; k++) {
            const Floats scale = storable(type, block.scale, extent.size / type->reaches[first + k]);
            const Floats minimum = extent.centre - scale * (type->highest / 2 + type->shifts[first + k]);
            lines[k] = (Line){scale, kind == WITH_MINIMUM ? storable(type, block.minimum, minimum) : 0};
        }
        screen(type, kind, run, lines, finalists);
    }
    for (int k = 0; k < TOGETHER; k++)
        lines[k] = refit(type, kind, run, block, finalists[k].line);
    screen(type, kind, run, lines, finalists);
    decide(type, kind, run, finalists, best);
}

static void choose(const MxStock *type, const Run *run, const Line *block, Rounded *best) {
    const Extent extent = extent_of(type, run->wanted, run->costs);
    const Floats usual = extent.size / type->usual_reach;
    if (type->codebook)
        mx_choose_entries(type->codebook, run, &block->scale, &usual, best);
    else if (type->uneven)
        choose_levels(type, UNEVEN, run, *block, extent, best);
    else if (type->has_minimum)
        choose_levels(type, WITH_MINIMUM, run, *block, extent, best);
    else
        choose_levels(type, EVEN, run, *block, extent, best);
}

static void store_scales(const MxStock *type, const Line *block, const Line *run, MxRunScales *scales) {
    const int has_factors = type->block > type->run;
    // A K-quant subtracts its minimum.
    const Line halves = has_factors ? (Line){block->scale, 0 - block->minimum} : *run;
    const Floats factor = whole(run->scale * inverse(block->scale), type->least_factor, type->most_factor);
    const Floats minimum_factor = whole(run->minimum * inverse(block->minimum), 0, type->most_factor);
    for (int lane = 0; lane < LANES; lane++)
        scales[lane] = (MxRunScales){halves.scale[lane], halves.minimum[lane], factor[lane], minimum_factor[lane]};
}

void mx_round_stock_patch(const MxStock *shared_type, const MxPatch *shared_patch, MxRunScales *scales) {
    const MxStock type = *shared_type; // Bytes written to `codes` might alias the originals.
    const MxPatch patch = *shared_patch;
    Floats errors[MX_MAX_PATCH];
    for (int row = 0; row < patch.rows; row += MX_STRIP) {
        Line block = {0};
        for (int first = 0; first < patch.columns; first += type.run) {
            if (type.block > type.run && first % type.block == 0)
                block = super_block(&type, &patch, row, first);
            Run run;
            Rounded best;
            read_run(&patch, row, first, type.run, errors, &run);
            choose(&type, &run, &block, &best);
            finish_run(&patch, &run, best.values, errors);
            for (int column = 0; column < type.run; column++) {
                const Bytes codes = __builtin_convertvector(best.codes[column], Bytes);
                memcpy(codes_at(&patch, &run, column), &codes, sizeof codes);
            }
            store_scales(&type, &block, &best.line, scales + first / type.run * patch.stride + row);
        }
    }
}

// Which experts each token goes through.
#pragma once
#include "ops.h"

typedef struct {
    int expert; // or MX_DROPPED
    int slot;   // its row among the results
    float share;
} mx_choice;

enum { MX_DROPPED = -1 };

// A batch's choices, sorted by expert: those of expert e are order[starts[e]] to order[starts[e + 1] - 1].
typedef struct {
    mx_choice *choices; // [token][top_k], the heaviest first
    int *order, *starts;
} mx_routing;

// Also asks the op's store, if it has one, for the experts.
bool mx_assign(mx_engine *engine, const mx_experts *op, const mx_span *span, mx_routing *routing);

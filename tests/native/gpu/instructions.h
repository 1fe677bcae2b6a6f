// The instructions that a warp's lanes execute together.
#pragma once
#include "fibers.h"
#include <stdbool.h>

enum { LANES = 32 };

// Returns false if the operands are not valid.
bool execute(Instruction instruction, Operands *lanes[LANES]);

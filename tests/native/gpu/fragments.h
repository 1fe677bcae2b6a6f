// The matrix instructions, with each number where the PTX and RDNA manuals put it. False means bad operands.
#pragma once
#include "instructions.h"

bool mma(Operands *lanes[LANES]);
bool warpgroup_mma(const Operands lanes[LANES]);
bool wmma(Operands *lanes[LANES], int generation);

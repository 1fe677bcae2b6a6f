// The attention kernels. Compiled once for each padded head size HEAD.
#include "attend_batch.h"
#include "attend_one.h"

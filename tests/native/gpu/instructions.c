#include "fragments.h"

enum { MOST_PENDING = 16 };

// A warp's warpgroup products happen at the last moment, when they are awaited.
typedef struct {
    Operands operands[MOST_PENDING][LANES];
    unsigned groups[MOST_PENDING], group, issued, done;
} Pending;

bool execute(Instruction instruction, Operands *lanes[LANES]) {
    static Pending of_warps[LANES];
    Pending *pending = &of_warps[running.thread / LANES];
    bool valid = true;
    switch (instruction) {
    case SYNC_WARP:
        break;
    case READ_LANE:
        for (int lane = 0; lane < LANES; lane++)
            lanes[lane]->b[0] = lanes[lanes[lane]->a[1]]->a[0];
        break;
    case MMA:
        return mma(lanes);
    case WMMA_RDNA3:
    case WMMA_RDNA4:
        return wmma(lanes, instruction == WMMA_RDNA3 ? 3 : 4);
    case LOAD_MATRICES:
        for (int lane = 0; lane < LANES; lane++) {
            valid &= (uintptr_t)lanes[lane]->row % 16 == 0;
            for (int i = 0; i < 4; i++)
                lanes[lane]->a[i] = ((const uint32_t *)lanes[8 * i + lane / 4]->row)[lane % 4];
        }
        break;
    case WARPGROUP_MMA:
        valid = pending->issued - pending->done < MOST_PENDING;
        for (int lane = 0; lane < LANES; lane++)
            pending->operands[pending->issued % MOST_PENDING][lane] = *lanes[lane];
        pending->groups[pending->issued++ % MOST_PENDING] = pending->group;
        break;
    case WARPGROUP_COMMIT:
        pending->group++;
        break;
    case WARPGROUP_AWAIT:
        while (pending->done != pending->issued &&
               pending->group - pending->groups[pending->done % MOST_PENDING] > lanes[0]->a[0])
            valid &= warpgroup_mma(pending->operands[pending->done++ % MOST_PENDING]);
        break;
    }
    return valid;
}

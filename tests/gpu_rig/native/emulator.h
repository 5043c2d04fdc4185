// What the scheduler (fibers.c), the twins of instructions (twins.c) and the log of accesses (trace.c) share.
#include <stdint.h>

typedef uint32_t u32;
typedef uint64_t u64;
typedef union { u64 wide; u32 bits; float real; void *pointer; } Register;

typedef struct Thread Thread;
typedef void Twin(Thread *warp, u32 lanes);  // one instruction, applied to the given lanes of a warp

enum { MAX_THREADS = 1024, MAX_COPIES = 64, SHARED_BYTES = 256 * 1024 };
typedef enum { RUNNING, AT_WARP_INSTRUCTION, AT_BARRIER, FINISHED } State;

typedef struct { void *target, *source; u32 bytes, group; } Copy;

struct Thread {
  Register in[16], out[4];  // the operands of the current instruction; retarget.py knows these offsets
  void *stack_pointer;
  State state;
  u32 number, index[3];
  Twin *instruction;
  u32 mask, barrier, vote;
  u32 copy_count, groups;  // of asynchronous copies: those in flight, and the groups committed so far
  Copy *copies;
};

#define EACH_LANE(lane, mask) \
  for (u32 lane, rest = (mask); rest && (lane = __builtin_ctz(rest), 1); rest &= rest - 1)

extern Thread *emu_thread;
extern char emu_shared[];
extern u32 emu_interval;  // it changes at each barrier and with each block

int is_allocated(u64 address, u64 size);
void fail(const char *format, ...);  // records the first fault, which ends the launch

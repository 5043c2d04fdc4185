// Runs a CUDA grid on one core: a block at a time, with a fiber for each thread. A thread runs until it must
// wait for others, and a warp until a barrier, so they drift as far apart as CUDA allows.
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "emulator.h"

enum { STACK_BYTES = 128 * 1024 + 64 };  // the 64 spreads stacks over cache sets

struct {  // the special registers, in the order of retarget.py's list
  u32 tid[3], ntid[3], ctaid[3], nctaid[3], laneid, warpsize, dynamic_smem_size;
} emu_registers;
Thread *emu_thread;
char emu_shared[SHARED_BYTES] __attribute__((aligned(1024)));
char emu_fault[256];
int emu_fault_site;
u32 emu_interval;

typedef struct {  // mirrored in emulator.py
  void (*kernel)(void *);
  void *arguments;
  u64 *allocations;  // start, end, start, end ..., in ascending order
  u32 allocation_count, grid[3], block[3], dynamic_shared, total_shared, reverse;
} Launch;

static const Launch *launch;
static Thread threads[MAX_THREADS];
static char stacks[MAX_THREADS][STACK_BYTES] __attribute__((aligned(64)));
static Copy copies[MAX_THREADS][MAX_COPIES];
static void *scheduler;

// Push the registers that a call must preserve, change stacks, and pop them. swapcontext would do, but it
// makes a system call each time. RESUME_SLOT is the word of a saved frame that says where to go on.
void switch_stacks(void **save, void *load);
#if defined(__x86_64__)
enum { FRAME_WORDS = 8, RESUME_SLOT = 6 };
__asm__(".text\n switch_stacks:\n"
        "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "mov %rsp, (%rdi); mov %rsi, %rsp\n"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; pop %rax; jmp *%rax\n");
#elif defined(__aarch64__)
enum { FRAME_WORDS = 20, RESUME_SLOT = 11 };
__asm__(".text\n .balign 4\n switch_stacks:\n"
        "sub sp, sp, #160\n"
        "stp x19, x20, [sp]; stp x21, x22, [sp, #16]; stp x23, x24, [sp, #32]; stp x25, x26, [sp, #48]\n"
        "stp x27, x28, [sp, #64]; stp x29, x30, [sp, #80]; stp d8, d9, [sp, #96]\n"
        "stp d10, d11, [sp, #112]; stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]\n"
        "mov x2, sp; str x2, [x0]; mov sp, x1\n"
        "ldp x19, x20, [sp]; ldp x21, x22, [sp, #16]; ldp x23, x24, [sp, #32]; ldp x25, x26, [sp, #48]\n"
        "ldp x27, x28, [sp, #64]; ldp x29, x30, [sp, #80]; ldp d8, d9, [sp, #96]\n"
        "ldp d10, d11, [sp, #112]; ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]\n"
        "add sp, sp, #160; ret\n");
#endif

static void park(State state) {
  emu_thread->state = state;
  switch_stacks(&emu_thread->stack_pointer, scheduler);
}

static void start_thread(void) {
  launch->kernel(launch->arguments);
  park(FINISHED);
}

void fail(const char *format, ...) {
  va_list values;
  va_start(values, format);
  if (!*emu_fault) vsnprintf(emu_fault, sizeof emu_fault, format, values);
  va_end(values);
}

int is_allocated(u64 address, u64 size) {
  u32 low = 0, high = launch->allocation_count;
  while (low < high) {
    u32 middle = (low + high) / 2;
    if (launch->allocations[2 * middle] <= address) low = middle + 1;
    else high = middle;
  }
  u64 end = low ? launch->allocations[2 * low - 1] : 0;
  return address < end && size <= end - address;
}

// What kernels call.

void emu_out_of_bounds(long index, long length, int site) {
  fail("index %ld is out of bounds for length %ld", index, length);
  emu_fault_site = site;
  park(FINISHED);
}

void emu_misaligned(long size) {
  fail("a %ld-byte access is misaligned", size);
  park(FINISHED);
}

void emu_check_allocated(u64 address, u64 size, int site) {
  if (!size || is_allocated(address, size)) return;
  fail("the %lu bytes at %#lx are outside every allocation", size, address);
  emu_fault_site = site;
  park(FINISHED);
}

// Returns how many of the block's threads gave a true predicate.
u32 emu_barrier(u32 barrier, u32 predicate) {
  emu_thread->barrier = barrier;
  emu_thread->vote = predicate != 0;
  park(AT_BARRIER);
  return emu_thread->vote;
}

// The two functions of libcudadevrt behind `cuda.cg.this_grid().sync()`.
u64 cudaCGGetIntrinsicHandle(u32 scope) { return scope; }

u32 cudaCGSynchronize(u64 handle, u32 flags) {
  if (launch->grid[0] * launch->grid[1] * launch->grid[2] > 1) {
    fail("the emulator runs one block at a time, so it cannot make several wait for each other");
    park(FINISHED);
  }
  return emu_barrier(UINT32_MAX, 0);
}

void emu_alone(Twin *instruction) {
  instruction(emu_thread - emu_registers.laneid, 1u << emu_registers.laneid);
  if (*emu_fault) park(FINISHED);
}

void emu_together(Twin *instruction, u32 mask) {
  emu_thread->instruction = instruction;
  emu_thread->mask = mask;
  if (!(mask >> emu_registers.laneid & 1)) fail("a lane is not in the mask of its own warp instruction");
  park(AT_WARP_INSTRUCTION);
}

// The scheduler.

static u32 in_order(u32 position, u32 count) { return launch->reverse ? count - 1 - position : position; }

// Run each lane until it waits, then each instruction whose lanes have all come. Returns whether any ran.
static int advance_warp(Thread *warp, u32 width) {
  u32 live = 0, advanced = 0;
  for (u32 position = 0; position < width; position++) {
    u32 lane = in_order(position, width);
    if (warp[lane].state == RUNNING) {
      memcpy(emu_registers.tid, warp[lane].index, sizeof emu_registers.tid);
      emu_registers.laneid = lane;
      emu_thread = warp + lane;
      switch_stacks(&scheduler, warp[lane].stack_pointer);
      if (*emu_fault) return 0;
    }
    live |= (u32)(warp[lane].state != FINISHED) << lane;
  }
  EACH_LANE(first, live) {
    Thread *leader = warp + first;
    if (leader->state != AT_WARP_INSTRUCTION) continue;
    u32 lanes = leader->mask & live, ready = 1;
    EACH_LANE(lane, lanes) {
      ready &= warp[lane].state == AT_WARP_INSTRUCTION && warp[lane].instruction == leader->instruction &&
               warp[lane].mask == leader->mask;
    }
    if (!ready) continue;
    leader->instruction(warp, lanes);
    EACH_LANE(lane, lanes) warp[lane].state = RUNNING;
    advanced = 1;
  }
  return advanced && !*emu_fault;
}

// Let the threads through their barrier. Returns whether any was waiting at one.
static int release_barrier(u32 count) {
  u32 barrier = 0, votes = 0;
  for (Thread *thread = threads; thread < threads + count; thread++) {
    if (thread->state == AT_WARP_INSTRUCTION) fail("deadlock: a lane named in a warp mask never came");
    if (thread->state != AT_BARRIER) continue;
    if (barrier && barrier != thread->barrier) fail("threads wait at different barriers");
    barrier = thread->barrier;
    votes += thread->vote;
  }
  if (!barrier || *emu_fault) return 0;
  for (Thread *thread = threads; thread < threads + count; thread++)
    if (thread->state == AT_BARRIER) thread->state = RUNNING, thread->vote = votes;
  return 1;
}

static void unravel(u32 index[3], u64 flat, const u32 shape[3]) {
  index[0] = flat % shape[0], index[1] = flat / shape[0] % shape[1], index[2] = flat / shape[0] / shape[1];
}

static void run_block(u32 count) {
  u32 warps = (count + 31) / 32;
  memset(emu_shared, 0xFF, launch->total_shared);  // NaN, or -1
  for (u32 i = 0; i < count; i++) {
    void **frame = (void **)(stacks[i] + STACK_BYTES) - FRAME_WORDS;
    frame[RESUME_SLOT] = start_thread;
    threads[i].stack_pointer = frame;
    threads[i].state = RUNNING;
    threads[i].copies = copies[i], threads[i].copy_count = threads[i].groups = 0;
  }
  do {
    emu_interval++;
    for (u32 position = 0; position < warps && !*emu_fault; position++) {
      u32 first = 32 * in_order(position, warps);
      while (advance_warp(threads + first, count - first < 32 ? count - first : 32)) {}
    }
  } while (release_barrier(count));
}

void emu_run(const Launch *requested) {
  launch = requested;
  *emu_fault = 0, emu_fault_site = -1;
  memcpy(emu_registers.ntid, launch->block, sizeof launch->block);
  memcpy(emu_registers.nctaid, launch->grid, sizeof launch->grid);
  emu_registers.warpsize = 32;
  emu_registers.dynamic_smem_size = launch->dynamic_shared;
  u32 count = launch->block[0] * launch->block[1] * launch->block[2];
  for (u32 i = 0; i < count; i++) unravel(threads[i].index, threads[i].number = i, launch->block);
  u64 blocks = (u64)launch->grid[0] * launch->grid[1] * launch->grid[2];
  for (u64 block = 0; block < blocks && !*emu_fault; block++) {
    unravel(emu_registers.ctaid, launch->reverse ? blocks - 1 - block : block, launch->grid);
    run_block(count);
  }
}

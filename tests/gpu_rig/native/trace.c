// A log of accesses to shared and global memory, for kernels that were built to keep one. traffic.py reads it.
#include <stdlib.h>

#include "emulator.h"

typedef struct {  // mirrored in traffic.py
  u64 address, instruction;
  u32 interval, thread, bytes, is_shared, site, is_store;
} Access;

Access *emu_trace;
u64 emu_trace_length;
static u64 capacity;

void emu_access(u64 address, u32 bytes, u32 site, u32 is_store) {
  int is_shared = address - (u64)emu_shared < SHARED_BYTES;
  if (!is_shared && !is_allocated(address, bytes)) return;  // a thread's own
  if (emu_trace_length == capacity) emu_trace = realloc(emu_trace, (capacity = 2 * capacity + 1024) * sizeof(Access));
  u64 instruction = (u64)__builtin_return_address(0);
  emu_trace[emu_trace_length++] =
      (Access){address, instruction, emu_interval, emu_thread->number, bytes, is_shared, site, is_store};
}

// The face of the stand-in driver. NVIDIA's bindings find every call through cuGetProcAddress, and this
// passes the question to entry_points.py.
#include <string.h>

void *(*stand_in_lookup)(const char *name);

// cuda.core makes this call after the interpreter has shut down, when Python cannot answer.
static int release_primary_context(int device) { return 0; }

// The back end makes these calls through ctypes, before it imports the bindings.
int cuInit(unsigned flags) { return ((int (*)(unsigned))stand_in_lookup("cuInit"))(flags); }
int cuDeviceGetCount(int *count) { return ((int (*)(int *))stand_in_lookup("cuDeviceGetCount"))(count); }
int cuDriverGetVersion(int *version) { return ((int (*)(int *))stand_in_lookup("cuDriverGetVersion"))(version); }

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long flags, int *missing) {
  *function = strcmp(name, "cuDevicePrimaryCtxRelease") ? stand_in_lookup(name) : release_primary_context;
  if (missing) *missing = !*function;
  return 0;
}

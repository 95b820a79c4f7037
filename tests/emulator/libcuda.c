// As much of libcuda.so.1 as Triton calls. It counts each launch, and hands it to Python if there is a callback.
#include <stddef.h>
#include <stdint.h>

enum { SUCCESS = 0, NO_DEVICE = 100, INVALID_IMAGE = 200 };
typedef int (*OnLaunch)(void *function, const void *config, void **parameters);

static OnLaunch on_launch;
static int shared_memory;
static const char *load_error;  // NULL if modules load
static intptr_t modules;
long emulator_launches;

void emulator_set_device(OnLaunch callback, int shared_bytes, const char *error) {
  on_launch = callback, shared_memory = shared_bytes, load_error = error;
}

int cuLaunchKernelEx(const void *config, void *function, void **parameters, void **extra) {
  emulator_launches++;
  return on_launch ? on_launch(function, config, parameters) : SUCCESS;
}

int cuModuleLoadData(void **module, const void *image) {
  *module = (void *)++modules;
  return load_error ? INVALID_IMAGE : SUCCESS;
}

int cuGetErrorString(int error, const char **text) {
  *text = error == INVALID_IMAGE ? load_error : "the emulator stopped";
  return SUCCESS;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  enum { WARP_SIZE = 10, REGISTERS = 12, SHARED_PER_SM = 81, SHARED_OPT_IN = 97 };
  switch (attribute) {
    case WARP_SIZE: *value = 32; break;
    case REGISTERS: *value = 65536; break;
    case SHARED_PER_SM:
    case SHARED_OPT_IN: *value = shared_memory; break;
    default: *value = 1;
  }
  return SUCCESS;
}

int cuFuncGetAttribute(int *value, int attribute, void *function) {
  enum { MOST_THREADS = 0 };
  *value = attribute == MOST_THREADS ? 1024 : 0;
  return SUCCESS;
}

// Every pointer passes for the device's.
int cuPointerGetAttributes(unsigned count, int *attributes, void **values, uint64_t pointer) {
  enum { MEMORY_TYPE = 2, DEVICE_POINTER = 3, ON_DEVICE = 2 };
  for (unsigned i = 0; i < count; i++) {
    if (attributes[i] == DEVICE_POINTER) *(uint64_t *)values[i] = pointer;
    if (attributes[i] == MEMORY_TYPE) *(unsigned *)values[i] = ON_DEVICE;
  }
  return SUCCESS;
}
int cuPointerGetAttribute(uint64_t *value, int attribute, uint64_t pointer) { *value = pointer; return SUCCESS; }

// Whatever looks for a GPU later in this process must still find none.
int cuInit(unsigned flags) { return NO_DEVICE; }

int cuModuleGetFunction(void **function, void *module, const char *name) { *function = module; return SUCCESS; }
int cuCtxGetCurrent(void **context) { *context = (void *)1; return SUCCESS; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = (void *)1; return SUCCESS; }
int cuCtxGetDevice(int *device) { *device = 0; return SUCCESS; }
int cuDeviceGet(int *device, int index) { *device = index; return SUCCESS; }
int cuCtxGetLimit(size_t *value, int limit) { *value = 0; return SUCCESS; }
int cuDriverGetVersion(int *version) { *version = 13000; return SUCCESS; }
int cuStreamIsCapturing(void *stream, int *status) { *status = 0; return SUCCESS; }
int cuCtxSetCurrent() { return SUCCESS; }
int cuCtxSetLimit() { return SUCCESS; }
int cuFuncSetAttribute() { return SUCCESS; }
int cuFuncSetCacheConfig() { return SUCCESS; }
int cuModuleUnload() { return SUCCESS; }

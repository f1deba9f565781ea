// A stand-in for the CUDA runtime, the driver, cuBLAS, cuDNN and NVML, for tests alone.
//
// Preloaded, it lets torch's real caching allocator run with no GPU. Kernels do nothing, and what
// is read back from a device is zeros. It is an oracle for the allocator, not for a GPU's peak.
// Every function that torch imports and that is not defined here is generated as a success.
//
//   FAKE_CUDA_MB            each device's capacity (8192)
//   FAKE_CUDA_DEVICES       how many devices (1)
//   FAKE_CUDA_CONTEXT_MB    what a context takes (0)
//   FAKE_CUDA_OTHERS_MB     what another process holds (0)
//   FAKE_CUDA_WORKSPACE_MB  what each convolution asks for (0)
//   FAKE_CUDA_FASTEST_MB    what cuDNN's fastest algorithm would like in its place (none)
//   FAKE_CUDA_CUBLAS_MB     what a cuBLAS handle takes outside PyTorch (0)
//   FAKE_CUDA_CONTAINER     if set, NVML lists no process of ours
//   FAKE_CUDA_NAMESPACE     if set, NVML lists no process but ours
//   FAKE_CUDA_BUSY          if set, an event is done only once someone has waited for it

#include <cudnn_version.h>
#include <dlfcn.h>
#include <driver_types.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

#define API extern "C" int

namespace {

constexpr int kOk = 0, kOutOfMemory = 2, kInvalidContext = 201, kNvmlUnsupported = 3, kNvmlTooSmall = 7;
constexpr int kCublasAllocFailed = 3, kNotReady = 600, kCaptureInvalidated = 901;
constexpr int kMostDevices = 8, kMultiprocessors = 132;
constexpr size_t kMiB = 1 << 20, kAlignment = 2 * kMiB;

size_t setting(const char* name, size_t fallback) {
  const char* text = getenv(name);
  return text ? strtoull(text, nullptr, 10) : fallback;
}

size_t capacity() { return setting("FAKE_CUDA_MB", 8192) * kMiB; }
size_t others() { return setting("FAKE_CUDA_OTHERS_MB", 0) * kMiB; }

struct Allocation {
  int device;
  size_t size;
};

struct Machine {
  std::recursive_mutex lock;
  std::map<char*, Allocation> allocations;
  size_t allocated[kMostDevices] = {};
  bool has_context[kMostDevices] = {};
  std::set<void*> pending_events;
  void* capturing = nullptr;
  bool capture_is_invalid = false;

  size_t ours(int device) {
    return allocated[device] + (has_context[device] ? setting("FAKE_CUDA_CONTEXT_MB", 0) * kMiB : 0);
  }

  size_t free_bytes(int device) {
    size_t used = ours(device) + others();
    return used < capacity() ? capacity() - used : 0;
  }

  bool make_context(int device) {
    return has_context[device] |= setting("FAKE_CUDA_CONTEXT_MB", 0) * kMiB <= free_bytes(device);
  }

  bool take(int device, size_t size) {
    if (!make_context(device) || size > free_bytes(device)) return false;
    allocated[device] += size;
    return true;
  }
};

// Never destroyed, since torch frees memory while the process exits.
Machine& machine = *new Machine;
using Guard = std::lock_guard<std::recursive_mutex>;

thread_local int current_device = 0, last_error = kOk, pushed_context = -1;
thread_local int capture_mode = cudaStreamCaptureModeGlobal;

int new_handle(void** handle) {
  static std::atomic<uintptr_t> next{0x10000};
  *handle = reinterpret_cast<void*>(next += 64);
  return kOk;
}

// Address space with no memory behind it until it is touched, which kernels never do.
char* address_space(size_t size) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  auto* mapped = static_cast<char*>(mmap(nullptr, size + kAlignment, PROT_READ | PROT_WRITE, flags, -1, 0));
  if (mapped == MAP_FAILED) return nullptr;
  size_t skipped = -reinterpret_cast<uintptr_t>(mapped) % kAlignment;
  if (skipped) munmap(mapped, skipped);
  munmap(mapped + skipped + size, kAlignment - skipped);
  return mapped + skipped;
}

template <typename T, typename V>
int answer(T* out, V value) {
  *out = static_cast<T>(value);
  return kOk;
}

int succeed() { return kOk; }

}  // namespace

// For tests: whether anything has made a context on a device.
API whyoom_virtual_gpu() { return 1; }
API fake_cuda_has_context(int device) { return machine.has_context[device]; }

// ---- Runtime ----

API cudaGetDeviceCount(int* count) { return answer(count, setting("FAKE_CUDA_DEVICES", 1)); }
API cudaGetDevice(int* device) { return answer(device, current_device); }
API cudaDriverGetVersion(int* version) { return answer(version, CUDA_VERSION_NUMBER); }
API cudaRuntimeGetVersion(int* version) { return answer(version, CUDA_VERSION_NUMBER); }
API cudaPeekAtLastError() { return last_error; }
extern "C" const char* cudaGetErrorString(int error) { return error == kOutOfMemory ? "out of memory" : "stand-in error"; }
extern "C" const char* cudaGetErrorName(int error) { return cudaGetErrorString(error); }

API cudaSetDevice(int device) {
  if (!machine.make_context(device)) return last_error = kOutOfMemory;
  return answer(&current_device, device);
}

API cudaGetLastError() {
  int error = last_error;
  last_error = kOk;
  return error;
}

API cudaMalloc(char** address, size_t size) {
  Guard guard(machine.lock);
  size = (size + 4095) / 4096 * 4096;
  if (!machine.take(current_device, size)) return last_error = kOutOfMemory;
  *address = address_space(size);
  machine.allocations[*address] = {current_device, size};
  return kOk;
}

API cudaFree(char* address) {
  Guard guard(machine.lock);
  if (auto found = machine.allocations.extract(address)) {
    munmap(address, found.mapped().size);
    machine.allocated[found.mapped().device] -= found.mapped().size;
  }
  return kOk;
}

API cudaMemGetInfo(size_t* free, size_t* total) {
  Guard guard(machine.lock);
  if (!machine.make_context(current_device)) return last_error = kOutOfMemory;
  *free = machine.free_bytes(current_device);
  return answer(total, capacity());
}

API cudaHostAlloc(void** address, size_t size, unsigned) { return posix_memalign(address, 4096, size) ? kOutOfMemory : kOk; }

API cudaFreeHost(void* address) {
  free(address);
  return kOk;
}

API cudaMemcpyAsync(void* to, const void*, size_t size, int kind) {
  if (kind == cudaMemcpyDeviceToHost) memset(to, 0, size);
  return kOk;
}

API cudaMemcpy(void* to, const void* from, size_t size, int kind) { return cudaMemcpyAsync(to, from, size, kind); }

API cudaPointerGetAttributes(cudaPointerAttributes* attributes, char* address) {
  Guard guard(machine.lock);
  auto after = machine.allocations.upper_bound(address);
  bool on_device = after != machine.allocations.begin() && address < std::prev(after)->first + std::prev(after)->second.size;
  attributes->type = on_device ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
  attributes->device = on_device ? std::prev(after)->second.device : 0;
  attributes->devicePointer = on_device ? address : nullptr;
  return answer(&attributes->hostPointer, nullptr);
}

API cudaGetDeviceProperties(cudaDeviceProp* gpu, int device) {
  *gpu = {};
  strcpy(gpu->name, "Stand-in GPU");
  gpu->uuid.bytes[15] = device;
  gpu->totalGlobalMem = capacity();
  gpu->major = 9;
  gpu->warpSize = gpu->maxBlocksPerMultiProcessor = 32;
  gpu->multiProcessorCount = kMultiprocessors;
  gpu->maxThreadsPerBlock = gpu->maxThreadsDim[0] = gpu->maxThreadsDim[1] = 1024;
  gpu->maxThreadsDim[2] = 64;
  gpu->maxThreadsPerMultiProcessor = 2048;
  gpu->maxGridSize[0] = INT32_MAX;
  gpu->maxGridSize[1] = gpu->maxGridSize[2] = UINT16_MAX;
  gpu->sharedMemPerBlock = 48 << 10;
  gpu->sharedMemPerBlockOptin = 227 << 10;
  gpu->sharedMemPerMultiprocessor = 228 << 10;
  gpu->regsPerBlock = gpu->regsPerMultiprocessor = 64 << 10;
  gpu->l2CacheSize = 50 * kMiB;
  return answer(&gpu->unifiedAddressing, 1);
}

// CUDA 12's headers rename the function above to this, and 13's do not.
#if CUDA_VERSION_NUMBER < 13000
API cudaGetDeviceProperties_v2(cudaDeviceProp* gpu, int device) { return cudaGetDeviceProperties(gpu, device); }
#endif

API cudaDeviceGetAttribute(int* value, int attribute, int device) {
  cudaDeviceProp gpu;
  cudaGetDeviceProperties(&gpu, device);
  switch (attribute) {
    case cudaDevAttrMaxThreadsPerBlock: return answer(value, gpu.maxThreadsPerBlock);
    case cudaDevAttrMaxGridDimX: return answer(value, gpu.maxGridSize[0]);
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return answer(value, gpu.maxGridSize[1]);
    case cudaDevAttrMaxSharedMemoryPerBlock: return answer(value, gpu.sharedMemPerBlock);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return answer(value, gpu.sharedMemPerBlockOptin);
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return answer(value, gpu.sharedMemPerMultiprocessor);
    case cudaDevAttrWarpSize: return answer(value, gpu.warpSize);
    case cudaDevAttrMultiProcessorCount: return answer(value, gpu.multiProcessorCount);
    case cudaDevAttrMaxThreadsPerMultiProcessor: return answer(value, gpu.maxThreadsPerMultiProcessor);
    case cudaDevAttrComputeCapabilityMajor: return answer(value, gpu.major);
    case cudaDevAttrComputeCapabilityMinor: return answer(value, gpu.minor);
    default: return answer(value, 1);
  }
}

API cudaFuncGetAttributes(cudaFuncAttributes* kernel) {
  memset(kernel, 0, offsetof(cudaFuncAttributes, preferredShmemCarveout));
  kernel->maxThreadsPerBlock = 1024;
  kernel->numRegs = 32;
  kernel->ptxVersion = kernel->binaryVersion = 90;
  return kOk;
}

API cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { return answer(blocks, 2); }

API cudaStreamIsCapturing(void* stream, int* status) {
  if (!machine.make_context(current_device)) return last_error = kOutOfMemory;
  return answer(status, stream && stream == machine.capturing);
}

API cudaStreamGetCaptureInfo(void* stream, int* status, uint64_t* id) {
  if (id) *id = 1;
  return cudaStreamIsCapturing(stream, status);
}

API cudaStreamGetCaptureInfo_v2(void* stream, int* status, uint64_t* id) { return cudaStreamGetCaptureInfo(stream, status, id); }
API cudaGraphGetNodes(void*, void*, size_t* count) { return answer(count, 1); }

API cudaStreamBeginCapture(void* stream) {
  machine.capture_is_invalid = false;
  return answer(&machine.capturing, stream);
}

API cudaStreamEndCapture(void*, void** graph) {
  machine.capturing = nullptr;
  return machine.capture_is_invalid ? last_error = kCaptureInvalidated : new_handle(graph);
}

API cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, capture_mode);
  return kOk;
}

API cudaEventRecord(void* event) {
  Guard guard(machine.lock);
  if (getenv("FAKE_CUDA_BUSY")) machine.pending_events.insert(event);
  return kOk;
}

API cudaEventQuery(void* event) {
  Guard guard(machine.lock);
  return machine.pending_events.count(event) ? kNotReady : kOk;
}

API cudaDeviceSynchronize() {
  Guard guard(machine.lock);
  machine.pending_events.clear();
  return kOk;
}

API cudaEventRecordWithFlags(void* event) { return cudaEventRecord(event); }
API cudaEventSynchronize() { return cudaDeviceSynchronize(); }
API cudaEventElapsedTime(float* milliseconds) { return answer(milliseconds, 1); }
API cudaDeviceCanAccessPeer(int* can) { return answer(can, 0); }

API cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -5);
}

API cudaGetDriverEntryPoint(const char* name, void** function, uint64_t, int* status) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  void* found = dlsym(self, name);
  *function = found ? found : reinterpret_cast<void*>(succeed);
  return status ? answer(status, 0) : kOk;
}

API cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, uint64_t flags, int* status) {
  return cudaGetDriverEntryPoint(name, function, flags, status);
}

extern "C" void** __cudaRegisterFatBinary() {
  static void* module;
  return &module;
}

#define MAKES_HANDLE(name) API name(void** handle) { return new_handle(handle); }
MAKES_HANDLE(__cudaGetKernel)
MAKES_HANDLE(cudaStreamCreateWithPriority)
MAKES_HANDLE(cudaEventCreate)
MAKES_HANDLE(cudaEventCreateWithFlags)
MAKES_HANDLE(cuCtxGetCurrent)
MAKES_HANDLE(cudaGraphInstantiateWithFlags)
MAKES_HANDLE(cublasLtCreate)
MAKES_HANDLE(cublasLtMatmulDescCreate)
MAKES_HANDLE(cublasLtMatmulPreferenceCreate)
MAKES_HANDLE(cublasLtMatrixLayoutCreate)
MAKES_HANDLE(cudnnCreate)
MAKES_HANDLE(cudnnCreateActivationDescriptor)
MAKES_HANDLE(cudnnCreateConvolutionDescriptor)
MAKES_HANDLE(cudnnCreateFilterDescriptor)
MAKES_HANDLE(cudnnCreateTensorDescriptor)

// ---- Driver. A context's handle is its device's ordinal plus one. ----

API cuInit() { return kOk; }
API cuCtxSetCurrent() { return kOk; }
API cuDriverGetVersion(int* version) { return answer(version, CUDA_VERSION_NUMBER); }
API cuDeviceGet(int* device, int ordinal) { return answer(device, ordinal); }
API cuDeviceGetAttribute(int* value) { return answer(value, 0); }
API cuGetErrorString(int error, const char** text) { return answer(text, cudaGetErrorString(error)); }
API cuDeviceGetName(char* name, int size) { return snprintf(name, size, "Stand-in GPU") < 0; }
API cuDevicePrimaryCtxRelease_v2() { return kOk; }
API cuCtxPushCurrent_v2(intptr_t context) { return answer(&pushed_context, context - 1); }
API cuCtxPopCurrent_v2() { return answer(&pushed_context, -1); }
API cuMemGetAllocationGranularity(size_t* size) { return answer(size, kAlignment); }
API cuMemAddressFree(char* address, size_t size) { return munmap(address, size); }
API cuMemAddressReserve(char** address, size_t size) { return (*address = address_space(size)) ? kOk : kOutOfMemory; }
API cuMemMap() { return kOk; }
API cuMemUnmap() { return kOk; }
API cuMemSetAccess() { return kOk; }

API cuDeviceGetUuid(cudaUUID_t* uuid, int device) {
  *uuid = {};
  return answer(&uuid->bytes[15], device);
}

API cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  return answer(active, machine.has_context[device]);
}

API cuDevicePrimaryCtxRetain(intptr_t* context, int device) {
  machine.has_context[device] = true;
  return answer(context, device + 1);
}

API cuMemGetInfo_v2(size_t* free, size_t* total) {
  Guard guard(machine.lock);
  if (pushed_context < 0) return kInvalidContext;
  // No source says that this call is safe during a capture, so the worst is assumed.
  machine.capture_is_invalid |= machine.capturing && capture_mode != cudaStreamCaptureModeRelaxed;
  *free = machine.free_bytes(pushed_context);
  return answer(total, capacity());
}

API cuMemCreate(Allocation** handle, size_t size) {
  Guard guard(machine.lock);
  if (!machine.take(current_device, size)) return kOutOfMemory;
  return answer(handle, new Allocation{current_device, size});
}

API cuMemRelease(Allocation* handle) {
  Guard guard(machine.lock);
  machine.allocated[handle->device] -= handle->size;
  delete handle;
  return kOk;
}

// ---- cuBLAS, and cuDNN's legacy API (TORCH_CUDNN_V8_API_DISABLED=1) ----

API cublasCreate_v2(void** handle) {
  Guard guard(machine.lock);
  return machine.take(current_device, setting("FAKE_CUDA_CUBLAS_MB", 0) * kMiB) ? new_handle(handle) : kCublasAllocFailed;
}

API cublasGetMathMode(void*, int* mode) { return answer(mode, 0); }
API cublasGetPointerMode_v2(void*, int* mode) { return answer(mode, 0); }

API cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void* result, int* count) {
  constexpr size_t kResultBytes = 96;
  memset(result, 0, kResultBytes);
  return answer(count, 1);
}

extern "C" size_t cudnnGetVersion() { return CUDNN_VERSION; }

API cudnnGetProperty(int which, int* value) {
  const int parts[] = {CUDNN_MAJOR, CUDNN_MINOR, CUDNN_PATCHLEVEL};
  return answer(value, parts[which]);
}

struct Algorithm {
  int id, status;
  float milliseconds;
  size_t workspace;
  int deterministic, math, reserved[3];
};

constexpr int kUsual = 1, kFastest = 0;

static size_t workspace(int algorithm) {
  size_t usual = setting("FAKE_CUDA_WORKSPACE_MB", 0);
  return (algorithm == kFastest ? setting("FAKE_CUDA_FASTEST_MB", usual) : usual) * kMiB;
}

// cuDNN's heuristics put the fastest first, whatever it needs. Its trials find the usual one as good.
static int rank(int* count, Algorithm* best, bool by_trial) {
  *count = 0;
  if (!by_trial && getenv("FAKE_CUDA_FASTEST_MB")) best[(*count)++] = {kFastest, kOk, 1, workspace(kFastest), 1, 0, {}};
  best[(*count)++] = {kUsual, kOk, 1, workspace(kUsual), 1, 0, {}};
  return kOk;
}

using P = void*;
#define CONVOLUTION(pass)                                                                                              \
  API cudnnGetConvolution##pass##Algorithm_v7(P, P, P, P, P, int, int* n, Algorithm* best) { return rank(n, best, false); } \
  API cudnnFindConvolution##pass##AlgorithmEx(P, P, P, P, P, P, P, P, int, int* n, Algorithm* best) { return rank(n, best, true); } \
  API cudnnGetConvolution##pass##WorkspaceSize(P, P, P, P, P, int algorithm, size_t* size) { return answer(size, workspace(algorithm)); }
CONVOLUTION(Forward)
CONVOLUTION(BackwardData)
CONVOLUTION(BackwardFilter)

API cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(void*, int, int, void*, void*, void*, void*, void*, size_t* size) {
  return answer(size, 0);
}

API cudnnGetBatchNormalizationBackwardExWorkspaceSize(void*, int, int, void*, void*, void*, void*, void*, void*, void*, size_t* size) {
  return answer(size, 0);
}

API cudnnGetBatchNormalizationTrainingExReserveSpaceSize(void*, int, int, void*, void*, size_t* size) { return answer(size, 0); }

// ---- NVML. A device's handle is its ordinal plus one. ----

struct Process {
  unsigned id;
  unsigned long long bytes;
  unsigned gpu_instance, compute_instance;
};

API nvmlInit() { return kOk; }
API nvmlInit_v2() { return kOk; }
API nvmlShutdown() { return kOk; }
API nvmlDeviceGetCount_v2(int* count) { return cudaGetDeviceCount(count); }
API nvmlSystemGetCudaDriverVersion_v2(int* version) { return cuDriverGetVersion(version); }
API nvmlDeviceGetHandleByPciBusId_v2(const char*, intptr_t* device) { return answer(device, current_device + 1); }
API nvmlDeviceGetHandleByUUID(const char* uuid, intptr_t* device) { return answer(device, uuid[strlen(uuid) - 1] - '0' + 1); }
API nvmlDeviceGetComputeRunningProcesses(intptr_t, unsigned* count) { return answer(count, 0); }
API nvmlDeviceGetNvLinkRemoteDeviceType() { return kNvmlUnsupported; }
API nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNvmlUnsupported; }
API nvmlDeviceGetGpuFabricInfoV() { return kNvmlUnsupported; }

API nvmlDeviceGetComputeRunningProcesses_v3(intptr_t device, unsigned* count, Process* processes) {
  Guard guard(machine.lock);
  unsigned room = *count, us = getenv("FAKE_CUDA_CONTAINER") ? 0 : getpid();
  *count = getenv("FAKE_CUDA_NAMESPACE") ? 1 : 2;
  if (room < *count) return kNvmlTooSmall;
  processes[0] = {us, machine.ours(device - 1), 0, 0};
  if (*count > 1) processes[1] = {1, others(), 0, 0};
  return kOk;
}

API nvmlDeviceGetMemoryInfo_v2(intptr_t device, size_t* memory) {
  Guard guard(machine.lock);
  size_t free = machine.free_bytes(device - 1), after_version[] = {capacity(), 0, free, capacity() - free};
  memcpy(memory + 1, after_version, sizeof after_version);
  return kOk;
}

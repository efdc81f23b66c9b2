#include "gpu/communicator.h"

#include <future>
#include <thread>
#include <utility>

#include "base/failure.h"
#include "kernels/reduce.h"

namespace kps {
namespace {

using namespace nvidia;

constexpr auto kPollTime = std::chrono::microseconds(20);
constexpr auto kMostAbortTime = std::chrono::seconds(5);

// By kps_dtype, and by kps_op.
constexpr int kTypes[] = {kUint8, kFloat16, kBfloat16, kFloat32, kFloat64, kInt32, kInt64};
constexpr int kOps[] = {kSum, kAvg, kMin, kMax};

void check_result(const Nccl& nccl, int result, const char* name) {
  if (result == 0) return;
  throw Failure(KPS_INTERNAL, text(name, " failed: ", nccl.ncclGetErrorString(result), "."));
}

int state_of(const Nccl& nccl, void* handle) {
  int state = 0;
  const int result = nccl.ncclCommGetAsyncError(handle, &state);
  return result ? result : state;
}

}  // namespace

UniqueId Communicator::new_id(const Nccl& nccl) {
  UniqueId id;
  check_result(nccl, nccl.ncclGetUniqueId(&id), "ncclGetUniqueId");
  return id;
}

void Communicator::join(const UniqueId& id) {
  Config config;
  call("ncclCommInitRankConfig",
       [&](void*) { return nccl_.ncclCommInitRankConfig(&handle_, size, id, rank, &config); });
}

void Communicator::call(const char* name, const std::function<int(void*)>& function) {
  const auto unless_aborted = [&](const std::function<int(void*)>& step) {
    std::unique_lock lock(mutex_, std::defer_lock);
    while (!aborted_ && !lock.try_lock()) std::this_thread::yield();  // An abort may keep it.
    if (aborted_) throw Failure(KPS_INTERNAL, "NCCL was aborted.");
    return step(handle_);
  };
  int result = unless_aborted(function);
  while (result == kInProgress) {
    std::this_thread::sleep_for(kPollTime);
    result = unless_aborted([&](void* handle) { return state_of(nccl_, handle); });
  }
  check_result(nccl_, result, name);
}

void Communicator::all_reduce(uint8_t* buffer, uint64_t bytes, int dtype, int op, Stream stream) {
  call("ncclAllReduce", [&](void* handle) {
    return nccl_.ncclAllReduce(buffer, buffer, bytes / size_of(dtype), kTypes[dtype], kOps[op],
                               handle, stream);
  });
}

void Communicator::reduce_scatter(uint8_t* buffer, uint64_t slice, int dtype, int op,
                                  Stream stream) {
  call("ncclReduceScatter", [&](void* handle) {
    return nccl_.ncclReduceScatter(buffer, buffer + rank * slice, slice / size_of(dtype),
                                   kTypes[dtype], kOps[op], handle, stream);
  });
}

void Communicator::all_gather(uint8_t* buffer, uint64_t slice, Stream stream) {
  call("ncclAllGather", [&](void* handle) {
    return nccl_.ncclAllGather(buffer + rank * slice, buffer, slice, kUint8, handle, stream);
  });
}

void Communicator::check() {
  call("NCCL", [&](void* handle) { return state_of(nccl_, handle); });
}

void Communicator::abort() {
  aborted_ = true;
  // On a thread that can be left behind, since neither NCCL nor the driver has a deadline.
  std::packaged_task<void()> task([self = shared_from_this()] {
    std::lock_guard lock(self->mutex_);
    self->device_.activate();  // Or this thread would open a context on GPU 0.
    if (void* handle = std::exchange(self->handle_, nullptr)) self->nccl_.ncclCommAbort(handle);
    if (!std::exchange(self->has_ended_, true)) self->abort_end_.set_value();
  });
  const std::future<void> done = task.get_future();
  std::thread thread(std::move(task));
  done.wait_for(kMostAbortTime) == std::future_status::ready ? thread.join() : thread.detach();
}

}  // namespace kps

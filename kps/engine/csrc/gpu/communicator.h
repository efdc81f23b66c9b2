#pragma once

#include <future>
#include <mutex>

#include "gpu/device.h"

namespace kps {

// NCCL among the workers of one host. All collectives are in place, and count in bytes. One thread
// makes the calls, and any may abort. NCCL allows that only while no thread is inside it, so the
// communicator is non-blocking, and is polled.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  Communicator(Device& device, int size, int rank)
      : size(size), rank(rank), device_(device), nccl_(device.nccl()) {}

  static nvidia::UniqueId new_id(const nvidia::Nccl& nccl);
  void join(const nvidia::UniqueId& id);  // Blocks until all have called it.

  void all_reduce(uint8_t* buffer, uint64_t bytes, int dtype, int op, Stream stream);
  // `buffer` holds one slice for each rank.
  void reduce_scatter(uint8_t* buffer, uint64_t slice, int dtype, int op, Stream stream);
  void all_gather(uint8_t* buffer, uint64_t slice, Stream stream);
  void check();  // Throws if work that was queued has failed, or been aborted.

  // Ends queued work, whose results are then worthless, and a call that waits for a lost peer.
  // It gives up after some seconds.
  void abort();
  void wait_until_aborted() const { aborted_in_nccl_.wait(); }  // Until NCCL has let go of it.

  const int size, rank;

 private:
  void call(const char* name, const std::function<int(void* handle)>& function);

  const Device& device_;
  const nvidia::Nccl& nccl_;
  std::atomic<bool> aborted_{false};
  std::mutex mutex_;  // Held during every call of NCCL's.
  void* handle_ = nullptr;
  std::promise<void> abort_end_;
  const std::shared_future<void> aborted_in_nccl_ = abort_end_.get_future();
  bool has_ended_ = false;
};

}  // namespace kps

#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

#include "base/clock.h"

namespace kps {

// Adds up the time in which at least one caller waits.
class Waits {
 public:
  void change(int by, double time) {
    std::lock_guard lock(mutex_);
    if (waiting_ > 0) seconds_ += std::max(time - changed_, 0.0);
    changed_ = std::max(changed_, time);
    waiting_ += by;
  }
  double seconds() {
    change(0, now());
    std::lock_guard lock(mutex_);
    return seconds_;
  }

 private:
  std::mutex mutex_;
  int waiting_ = 0;
  double changed_ = 0, seconds_ = 0;
};

// What kps_read_stats reports. Any thread may read or add.
struct Counters {
  std::atomic<uint64_t> bytes_sent{0};
  std::atomic<uint64_t> bytes_received{0};
  std::atomic<uint64_t> bytes_served{0};
  std::atomic<uint64_t> exchanges{0};
  std::atomic<uint64_t> cancelled{0};
  std::atomic<uint64_t> wait_nanoseconds{0};
  std::atomic<uint64_t> chunked_bytes{0};
  std::atomic<uint64_t> chunked_nanoseconds{0};
  std::atomic<uint64_t> steps{0}, earlier_steps{0};
  std::atomic<uint64_t> stalls{0}, negotiated{0};
  std::atomic<uint32_t> rounds{0};
  Waits waits;
};

}  // namespace kps

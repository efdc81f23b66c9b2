#pragma once

#include <atomic>
#include <mutex>

#include "tables/shard.h"

namespace kps {

// All the rows that one process holds. It outlasts generations, and any thread may use it.
class Store {
 public:
  explicit Store(std::string owner);  // As in messages.

  // Carries out the orders of a request from that worker.
  Bytes serve(int rank, const Bytes& request);

  const uint64_t number;  // No other store of this process has had it.
  // Whether the job has tables, as far as this process knows.
  std::atomic<bool> is_in_use{false};

 private:
  void serve(int rank, const kps_order& order, Unpacker payload, Packer& out);
  Shard* find(const kps_order& order);
  Failure out_of_memory(const kps_table& table) const;

  const std::string owner_;
  std::mutex mutex_;
  std::map<uint64_t, Shard> shards_;
};

}  // namespace kps

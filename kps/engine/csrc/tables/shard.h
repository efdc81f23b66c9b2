#pragma once

#include <map>
#include <set>

#include "tables/bucket.h"
#include "tables/column.h"
#include "tables/optimizers.h"
#include "tables/packing.h"

namespace kps {

// One server's part of one table. A pull changes nothing, and a push only waits here. So a step
// that does not reach its commit leaves no trace.
class Shard {
 public:
  explicit Shard(const kps_table& table);

  const kps_table& table() const { return table_; }
  uint64_t rows() const { return made_ - freed_.size(); }
  uint64_t bytes() const;
  kps_holding holding() const;

  // Keys in. Out: a PullHead and, if the table has changed, a byte for each key and the rows of
  // those for which that is 1.
  void pull(Unpacker& in, Packer& out);
  // A PushHead, the keys, under a min_count how often each was seen, and their gradients.
  void push(int rank, uint64_t seed, Unpacker in);
  void commit(const kps_commit& commit);
  // The keys, and the rows.
  void write(Unpacker& in);

  void hold(int bucket) { buckets_.at(bucket).is_held = true; }
  bool holds(int bucket) const { return buckets_.at(bucket).is_held; }
  void drop(int bucket) { buckets_.at(bucket).clear(freed_); }
  void get(const kps_order& order, Packer& out);
  void put(const Block& block, bool overlays);
  void seal(const kps_commit* last);

  std::set<int> released_by;

 private:
  struct Push {
    uint64_t seed;
    Unpacker data;
  };

  Bucket& bucket_for(int64_t key);
  Bucket& held(int bucket);
  void use_optimizer(int optimizer);
  void check_optimizer(const kps_commit& commit) const;
  void apply(const kps_commit& commit);
  void make_room(uint64_t rows);
  uint32_t new_row();
  bool evict(uint32_t step);  // Returns whether a row of that step was among those evicted.

  kps_table table_;
  std::vector<Bucket> buckets_;
  Column values_, slots_;
  uint32_t made_ = 0;
  std::vector<uint32_t> freed_;

  uint32_t step_ = 0;
  bool changed_ = false;
  int optimizer_ = KPS_NO_OPTIMIZER;
  kps_commit last_{};
  std::map<int, Push> pushes_;  // Each worker's latest.
  KeyedRows merged_;
};

struct PullHead {
  uint64_t seed;  // It is fixed by the first step.
  uint32_t step, changed;
};

struct PushHead {
  uint32_t generation, round, number, unused;  // As in its commit.
  double count;                                // As in kps_start_weighted.
};

}  // namespace kps

#pragma once

#include <optional>
#include <vector>

#include "tables/index.h"

namespace kps {

// The keys of one bucket on one server, and which of them goes next. That is the oldest by step and
// then by key, so it does not depend on the order in which anything came.
class Bucket {
 public:
  explicit Bucket(uint64_t quota = 0) : quota_(quota) {}  // 0 for no limit.

  Index& index() { return index_; }
  uint64_t rows() const { return rows_.count; }
  // Gives an entry of `index` its new place and step.
  void set(Entry& entry, uint32_t place, uint32_t step);
  // Both keep it within its quota. Evicted rows' numbers go to `freed`, and the result is the
  // latest step among those rows, or 0.
  uint32_t evict_rows(std::vector<uint32_t>& freed);
  void evict_counters(uint32_t step);
  void clear(std::vector<uint32_t>& freed);

  // The sorted keys of what has changed after that step. They are kept until `forget_order`.
  const std::vector<int64_t>& changed_since(int64_t step);
  void forget_order();

  bool is_held = false;
  // Before this step, something changed that no entry shows. Evicted rows do not count: they are
  // evicted again when a later part is laid over an earlier one.
  uint32_t whole_since = 0;

 private:
  struct Kind {
    uint64_t count = 0;
    std::vector<std::pair<uint32_t, int64_t>> ages;  // A heap, with stale entries.
  };

  Kind& kind_of(const Entry& entry) { return entry.has_row() ? rows_ : counters_; }
  Entry take_oldest(Kind& kind);

  uint64_t quota_;
  Index index_;
  Kind rows_, counters_;
  std::vector<int64_t> order_;
  std::optional<int64_t> order_since_;
};

}  // namespace kps

#include "tables/bucket.h"

#include <functional>

namespace kps {

void Bucket::set(Entry& entry, uint32_t place, uint32_t step) {
  if (entry.place) --kind_of(entry).count;
  entry.place = place;
  entry.step = step;
  Kind& kind = kind_of(entry);
  ++kind.count;
  order_since_.reset();
  if (quota_ == 0) return;
  if (kind.ages.size() < 2 * kind.count + 64) {
    kind.ages.emplace_back(step, entry.key);
    return std::push_heap(kind.ages.begin(), kind.ages.end(), std::greater());
  }
  kind.ages.clear();
  index_.for_each([&](const Entry& each) {
    if (&kind_of(each) == &kind) kind.ages.emplace_back(each.step, each.key);
  });
  std::make_heap(kind.ages.begin(), kind.ages.end(), std::greater());
}

Entry Bucket::take_oldest(Kind& kind) {
  for (;;) {
    std::pop_heap(kind.ages.begin(), kind.ages.end(), std::greater());
    const auto [step, key] = kind.ages.back();
    kind.ages.pop_back();
    Entry* const entry = index_.find(key);
    if (!entry || entry->step != step || &kind_of(*entry) != &kind) continue;
    const Entry oldest = *entry;
    index_.erase(*entry);
    --kind.count;
    order_since_.reset();
    return oldest;
  }
}

uint32_t Bucket::evict_rows(std::vector<uint32_t>& freed) {
  uint32_t newest = 0;
  while (quota_ > 0 && rows_.count > quota_) {
    const Entry oldest = take_oldest(rows_);
    freed.push_back(oldest.row());
    newest = oldest.step;
  }
  return newest;
}

void Bucket::evict_counters(uint32_t step) {
  for (; quota_ > 0 && counters_.count > 4 * std::max<uint64_t>(quota_, 4096); whole_since = step) {
    take_oldest(counters_);
  }
}

void Bucket::clear(std::vector<uint32_t>& freed) {
  index_.for_each([&](const Entry& entry) {
    if (entry.has_row()) freed.push_back(entry.row());
  });
  *this = Bucket(quota_);
}

const std::vector<int64_t>& Bucket::changed_since(int64_t step) {
  if (order_since_ == step) return order_;
  order_.clear();
  index_.for_each([&](const Entry& entry) {
    if (entry.step > step) order_.push_back(entry.key);
  });
  std::sort(order_.begin(), order_.end());
  order_since_ = step;
  return order_;
}

void Bucket::forget_order() {
  order_ = std::vector<int64_t>();
  order_since_.reset();
}

}  // namespace kps

#pragma once

#include <cstring>
#include <utility>
#include <vector>

#include "kernels/isa.h"
#include "tables/keys.h"
#include "tables/pages.h"

namespace kps {

// A key that has a row, or that is being counted until it gets one. Blocks store these too.
struct Entry {
  static constexpr uint32_t kCounter = 1u << 31;

  int64_t key = 0;
  uint32_t step = 0;   // When it last changed.
  uint32_t place = 0;  // Its row's number plus 1, or kCounter plus the count. 0 if it is empty.

  bool has_row() const { return place != 0 && place < kCounter; }
  uint32_t row() const { return place - 1; }
};

// A hash table with linear probing, in which finding a key takes about one cache miss.
class Index {
 public:
  size_t size() const { return size_; }
  // Two cache lines, since a probe often runs into the next.
  void prefetch(int64_t key) const {
    const size_t i = home(key);
    __builtin_prefetch(&slots_[i]);
    __builtin_prefetch(&slots_[(i + 4) & (slots_.size() - 1)]);
  }

  Entry* find(int64_t key) {
    Entry& entry = probe(key);
    return entry.place ? &entry : nullptr;
  }

  // If the entry is new, its place is 0, and the caller must set it.
  Entry& insert(int64_t key) {
    if (4 * (size_ + 1) > 3 * slots_.size()) resize(2 * slots_.size());
    Entry& entry = probe(key);
    size_ += !entry.place;
    entry.key = key;
    return entry;
  }

  void erase(Entry& entry) {
    const size_t mask = slots_.size() - 1;
    size_t gap = &entry - slots_.data();
    for (size_t i = (gap + 1) & mask; slots_[i].place; i = (i + 1) & mask) {
      if (((i - home(slots_[i].key)) & mask) < ((i - gap) & mask)) continue;
      slots_[std::exchange(gap, i)] = slots_[i];
    }
    slots_[gap] = {};
    --size_;
  }

  // Keeps room for about as many as it had.
  void clear() {
    size_t room = kLeast;
    while (room < 2 * size_) room *= 2;
    slots_.assign(room, {});
    size_ = 0;
  }

  template <typename Visit>
  void for_each(Visit visit) const {
    for (const Entry& entry : slots_) entry.place ? visit(entry) : void();
  }

 private:
  using Slots = std::vector<Entry, InHugePages<Entry>>;
  static constexpr size_t kLeast = 4;

  size_t home(int64_t key) const { return mix(key) & (slots_.size() - 1); }

  Entry& probe(int64_t key) {
    size_t i = home(key);
    while (slots_[i].place && slots_[i].key != key) i = (i + 1) & (slots_.size() - 1);
    return slots_[i];
  }

  void resize(size_t room) {
    for (const Entry& entry : std::exchange(slots_, Slots(room))) {
      if (entry.place) probe(entry.key) = entry;
    }
  }

  Slots slots_ = Slots(kLeast);
  size_t size_ = 0;
};

// Rows are short, and a call of memcpy for each would take longer than the copy.
inline float* copy_row(const float* from, size_t width, float* to) {
  size_t i = 0;
  for (; i + 8 <= width; i += 8) std::memcpy(to + i, from + i, 8 * sizeof(float));
  for (; i < width; ++i) to[i] = from[i];
  return to + width;
}

// The rows of some distinct keys, in the order in which those first came.
struct KeyedRows {
  void clear(int new_width) {
    width = new_width;
    index.clear();
    keys.clear();
    seen.clear();
    values.clear();
  }

  // A new key has no room for its row until `make_room`.
  uint32_t number_of(int64_t key) {
    Entry& entry = index.insert(key);
    if (!entry.place) {
      keys.push_back(key);
      entry.place = keys.size();
    }
    return entry.row();
  }

  void make_room() {
    seen.resize(keys.size());
    values.resize(keys.size() * width);
  }

  std::vector<uint32_t> numbers_of(const std::vector<int64_t>& more) {
    std::vector<uint32_t> numbers(more.size());
    for (size_t i = 0; i < more.size(); ++i) numbers[i] = number_of(more[i]);
    return numbers;
  }

  // Adds `factor` times the rows. Without `counts`, each key has been seen once.
  void add(const std::vector<uint32_t>& numbers, const uint32_t* counts, const float* rows,
           float factor) {
    make_room();
    dispatch(best_isa(), [&, length = width](auto) {
      for (size_t i = 0; i < numbers.size(); ++i) {
        seen[numbers[i]] += counts ? counts[i] : 1;
        float* __restrict sum = row(numbers[i]);
        for (int j = 0; j < length; ++j) sum[j] += factor * rows[i * length + j];
      }
    });
  }

  float* row(size_t number) { return values.data() + number * width; }

  int width = 0;
  Index index;
  std::vector<int64_t> keys;
  std::vector<uint32_t> seen;
  std::vector<float> values;
};

}  // namespace kps

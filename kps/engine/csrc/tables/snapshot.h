#pragma once

#include <vector>

#include "tables/packing.h"

namespace kps {

// A saved table, read where it lies. Memory holds a few bytes for each page of keys, and finding a
// row takes two reads. The file is not mapped, since the kernel would count much of it as ours.
class Snapshot {
 public:
  Snapshot(int file, kps_table& table);  // A table that has trained gives `table` its seed.

  bool read(int64_t key, float* row) const;  // Returns whether the key has one.

 private:
  static constexpr uint32_t kPageEntries = 128;
  struct Page {
    int64_t first_key;
    uint64_t entries_at, rows_at;  // The latter, and `rows`, are its block's.
    uint32_t entries, rows, stride;
  };

  void read_at(uint64_t offset, void* data, uint64_t bytes) const;

  std::shared_ptr<int> file_;  // Not an Fd, since a forked child may go on reading.
  int width_;
  std::vector<std::vector<Page>> buckets_;
};

}  // namespace kps

// What follows from a key alone: its bucket, and its row's first value. Saved tables rest on both.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kps_tables.h"

namespace kps {

// SplitMix64's finaliser, which gives no two keys the same hash.
inline uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// Each bucket evicts by itself, so it must be large enough to stand for the whole table.
inline int buckets_of(const kps_table& table) {
  int64_t count = KPS_BUCKETS;
  if (table.input_dim > 0) count = std::min(count, table.input_dim / 256);
  if (table.max_rows > 0) count = std::min(count, table.max_rows / 4096);
  return std::max<int64_t>(count, 1);
}

inline int bucket_of(int64_t key, int buckets) { return (mix(key) >> 32) * buckets >> 32; }

void write_first_row(const kps_table& table, int64_t key, float* row);

}  // namespace kps

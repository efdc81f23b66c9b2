#pragma once

#include <cstdint>

namespace kps {

// Rows of floats in one mapping, which grows without a copy.
class Column {
 public:
  Column() = default;
  Column(const Column&) = delete;
  ~Column() { reset(0); }

  void reset(uint64_t width);  // Frees all.
  // Throws std::bad_alloc also if the kernel would grant the memory, and then kill for it.
  void reserve(uint64_t rows);
  float* operator[](uint64_t row) const { return data_ + row * width_; }

 private:
  float* data_ = nullptr;
  uint64_t width_ = 0, bytes_ = 0;
};

}  // namespace kps

#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

namespace kps {

struct Span {
  uint8_t* data;
  uint64_t size;
};

// A run of bytes that may lie in several places. This is how tensors are fused without a copy.
class Bytes {
 public:
  Bytes() = default;
  Bytes(void* data, uint64_t size, std::shared_ptr<void> owner = nullptr);
  static Bytes allocate(uint64_t size);
  // For what is written once, when page faults could take longer than the writing. So it is in
  // huge pages, and a large one takes over the memory of the last that was dropped.
  static Bytes allocate_result(uint64_t size);
  static Bytes copy_of(std::string_view text);

  void append(const void* data, uint64_t size);
  Bytes slice(uint64_t offset, uint64_t size) const;
  // The longest contiguous piece that starts at `offset`.
  Span piece_at(uint64_t offset) const;
  // Sizes must be equal. Pieces that already are the source are skipped.
  void copy_from(const Bytes& source) const;

  uint64_t size() const { return rest_.empty() ? first_.size : rest_.back().end; }
  // These two are for bytes in one piece.
  uint8_t* data() const { return first_.data; }
  std::string_view view() const { return {reinterpret_cast<const char*>(data()), size()}; }

 private:
  struct Later {
    Span span;
    uint64_t end;
  };

  Span first_{};  // Apart, since most have no other and then allocate nothing.
  std::vector<Later> rest_;
  std::shared_ptr<void> owner_;
};

// Hands out blocks of one size, the last one freed first: it is mapped, and likely in the cache.
// For one thread. It must outlive its blocks.
class BlockPool {
 public:
  explicit BlockPool(uint64_t block_size) : block_size_(block_size) {}
  Bytes take(uint64_t size);

 private:
  const uint64_t block_size_;
  std::vector<Bytes> all_;
  std::vector<uint8_t*> free_;
};

}  // namespace kps

// Requests, answers and blocks are arrays, each padded to a multiple of 8 bytes and used in place.
#pragma once

#include <cstring>

#include "base/failure.h"
#include "base/memory.h"
#include "tables/index.h"

namespace kps {

inline uint64_t padded(uint64_t bytes) { return (bytes + 7) / 8 * 8; }

inline bool has_short_keys(const kps_table& table) {
  return 0 < table.input_dim && table.input_dim <= UINT32_MAX;
}

class Packer {
 public:
  // The result is valid until the next call.
  template <typename T>
  T* add(uint64_t count) {
    const uint64_t bytes = padded(count * sizeof(T)), at = size_;
    if (at + bytes > room_.size()) {
      const Bytes larger = Bytes::allocate(at + std::max(bytes + 1024, at));
      if (at > 0) std::memcpy(larger.data(), room_.data(), at);
      room_ = larger;
    }
    size_ += bytes;
    if (bytes > 0) std::memset(room_.data() + size_ - 8, 0, 8);
    return reinterpret_cast<T*>(room_.data() + at);
  }

  template <typename T>
  void put(const T& value) {
    *add<T>(1) = value;
  }

  // How many `positions` there are, and the keys at those.
  void put_keys(const kps_table& table, const std::vector<int64_t>& keys,
                const std::vector<uint32_t>& positions) {
    const auto fill = [&](auto* to) {
      for (uint32_t i : positions) *to++ = keys[i];
    };
    put(uint64_t{positions.size()});
    has_short_keys(table) ? fill(add<uint32_t>(positions.size()))
                          : fill(add<int64_t>(positions.size()));
  }

  // What is added from here to `end_order` is its payload.
  void begin_order(int kind, const kps_table& table, uint64_t flags = 0, int bucket = 0,
                   int64_t from = 0, int64_t since = 0) {
    order_ = size_;
    put(kps_order{kind, bucket, from, since, flags, 0, table});
  }
  void end_order() {
    reinterpret_cast<kps_order*>(room_.data() + order_)->bytes = size_ - order_ - sizeof(kps_order);
  }

  Bytes bytes() const { return room_.slice(0, size_); }

 private:
  Bytes room_;
  uint64_t size_ = 0, order_ = 0;
};

class Unpacker {
 public:
  explicit Unpacker(Bytes bytes) : bytes_(std::move(bytes)) {}

  template <typename T>
  const T* take(uint64_t count = 1) {
    if (count > left() / sizeof(T)) throw Failure(KPS_INTERNAL, "A table's data is cut short.");
    const uint64_t at = std::exchange(at_, std::min(at_ + padded(count * sizeof(T)), size()));
    return reinterpret_cast<const T*>(bytes_.data() + at);
  }

  std::vector<int64_t> take_keys(const kps_table& table) {
    const uint64_t count = *take<uint64_t>();
    const auto widened = [&](auto* keys) { return std::vector<int64_t>(keys, keys + count); };
    return has_short_keys(table) ? widened(take<uint32_t>(count)) : widened(take<int64_t>(count));
  }

  Unpacker take_part(uint64_t bytes) {
    const uint64_t at = at_;
    take<char>(bytes);
    return Unpacker(bytes_.slice(at, bytes));
  }

  uint64_t left() const { return size() - at_; }

 private:
  uint64_t size() const { return bytes_.size(); }

  Bytes bytes_;
  uint64_t at_ = 0;
};

inline uint64_t stride_of(const kps_block& head) { return uint64_t(head.width) * (1 + head.slots); }

// Of what follows that head. It may come from a file, so this throws unless it suits the table.
uint64_t checked_size(const kps_block& head, const kps_table& table, uint64_t most);

struct Block {
  Block(Unpacker& from, const kps_table& table);

  const float* row(const Entry& entry) const { return rows + entry.row() * stride_of(head); }

  const kps_block& head;
  const Entry* entries;
  const float* rows;
};

}  // namespace kps

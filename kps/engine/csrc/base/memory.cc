#include "base/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <new>

namespace kps {
namespace {

// Past 2 KiB glibc copies with `rep movsb`. On Zen 3 that takes 15 times as long if the target is
// just after the source within their pages, as a large NumPy array is after shared memory.
bool is_slow_in_one_piece(const void* to, const void* from) {
  const uintptr_t ahead = (uintptr_t(to) - uintptr_t(from)) % 4096;
  return ahead > 0 && ahead < 32;
}

// malloc maps a block of this size afresh each time.
constexpr uint64_t kLeastReused = 32 << 20, kMostReused = 256 << 20;

Bytes in_huge_pages(uint64_t size) {
  Bytes made = Bytes::allocate(size);
  const uint64_t page = getpagesize(), skipped = -uintptr_t(made.data()) % page;
  if (size >= 4 << 20)
    madvise(made.data() + skipped, (size - skipped) / page * page, MADV_HUGEPAGE);
  return made;
}

}  // namespace

Bytes::Bytes(void* data, uint64_t size, std::shared_ptr<void> owner) : owner_(std::move(owner)) {
  append(data, size);
}

Bytes Bytes::allocate(uint64_t size) {
  // Aligned by hand, since malloc takes its slow path for that.
  size_t room = size + 63;
  void *const block = operator new(room), *data = block;
  std::align(64, size, data, room);
  return {data, size, {block, [](void* freed) { operator delete(freed); }}};
}

Bytes Bytes::allocate_result(uint64_t size) {
  if (size < kLeastReused || size > kMostReused) return in_huge_pages(size);
  static std::atomic<Bytes*> spare;  // No lock, which a forked child could find held.
  std::unique_ptr<Bytes> block(spare.exchange(nullptr));
  if (!block || block->size() < size || block->size() > 2 * size) {
    block = std::make_unique<Bytes>(in_huge_pages(size));
  }
  uint8_t* const data = block->data();
  return {data, size, {block.release(), [](Bytes* dropped) { delete spare.exchange(dropped); }}};
}

Bytes Bytes::copy_of(std::string_view text) {
  Bytes copy = allocate(text.size());
  std::copy(text.begin(), text.end(), copy.data());
  return copy;
}

void Bytes::append(const void* data, uint64_t size) {
  if (size == 0) return;
  const Span span{static_cast<uint8_t*>(const_cast<void*>(data)), size};
  first_.size == 0 ? void(first_ = span) : rest_.push_back({span, this->size() + size});
}

Span Bytes::piece_at(uint64_t offset) const {
  if (offset < first_.size) return {first_.data + offset, first_.size - offset};
  const auto is_before = [&](const Later& later) { return later.end <= offset; };
  const auto [span, end] =
      rest_.at(std::partition_point(rest_.begin(), rest_.end(), is_before) - rest_.begin());
  return {span.data + span.size - (end - offset), end - offset};
}

Bytes Bytes::slice(uint64_t offset, uint64_t size) const {
  Bytes part;
  part.owner_ = owner_;
  while (part.size() < size) {
    const Span piece = piece_at(offset + part.size());
    part.append(piece.data, std::min(piece.size, size - part.size()));
  }
  return part;
}

void Bytes::copy_from(const Bytes& source) const {
  for (uint64_t done = 0; done < size();) {
    const Span to = piece_at(done), from = source.piece_at(done);
    uint64_t step = std::min(to.size, from.size);
    if (is_slow_in_one_piece(to.data, from.data)) step = std::min<uint64_t>(step, 2048);
    if (to.data != from.data) std::memcpy(to.data, from.data, step);
    done += step;
  }
}

Bytes BlockPool::take(uint64_t size) {
  if (free_.empty()) {
    all_.push_back(Bytes::allocate(block_size_));
    free_.reserve(all_.size());
    free_.push_back(all_.back().data());
  }
  uint8_t* block = free_.back();
  free_.pop_back();
  return {block, size, {block, [this](uint8_t* freed) { free_.push_back(freed); }}};
}

}  // namespace kps

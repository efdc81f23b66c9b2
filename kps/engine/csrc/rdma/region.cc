#include "rdma/region.h"

#include <sys/mman.h>

#include <algorithm>

#include "base/failure.h"

namespace kps {

constexpr uint64_t kGrain = 4096;

Bytes map_for_card(uint64_t size) {
  void* const base =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) throw std::bad_alloc();
  madvise(base, size, MADV_DONTFORK);
  return {base, size, {base, [size](void* mapped) { munmap(mapped, size); }}};
}

Region::Region(Bytes memory) : state_(new State{memory, {{0, memory.size()}}}) {}

std::optional<Bytes> Region::take(uint64_t size) {
  const uint64_t taken = (std::max<uint64_t>(size, 1) + kGrain - 1) / kGrain * kGrain;
  auto& gaps = state_->gaps;
  const auto gap = std::find_if(gaps.begin(), gaps.end(),
                                [&](const auto& each) { return each.second >= taken; });
  if (gap == gaps.end()) return {};
  const uint64_t offset = gap->first;
  if (gap->second > taken) gaps[offset + taken] = gap->second - taken;
  gaps.erase(gap);
  uint8_t* const data = state_->memory.data() + offset;
  const auto free = [state = state_, offset, taken](void*) { state->give_back(offset, taken); };
  return Bytes(data, size, {data, free});
}

void Region::State::give_back(uint64_t offset, uint64_t size) {
  if (const auto next = gaps.extract(offset + size)) size += next.mapped();
  const auto after = gaps.lower_bound(offset);
  if (after != gaps.begin() && std::prev(after)->first + std::prev(after)->second == offset) {
    std::prev(after)->second += size;
  } else {
    gaps[offset] = size;
  }
}

}  // namespace kps

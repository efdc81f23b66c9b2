#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <memory>
#include <new>

namespace kps {

// Keys and rows are used at random, so in small pages each use would also miss the TLB.
constexpr uint64_t kHugePage = 2 << 20;

// An allocator for sizes that are powers of two.
template <typename T>
struct InHugePages {
  using value_type = T;

  T* allocate(size_t count) {
    const size_t bytes = count * sizeof(T);
    if (bytes < kHugePage) return std::allocator<T>().allocate(count);
    void* const mapped = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) throw std::bad_alloc();
    const size_t lead = -reinterpret_cast<uintptr_t>(mapped) % kHugePage;
    char* const start = static_cast<char*>(mapped) + lead;
    if (lead) munmap(mapped, lead);
    munmap(start + bytes, kHugePage - lead);
    madvise(start, bytes, MADV_HUGEPAGE);
    return reinterpret_cast<T*>(start);
  }

  void deallocate(T* data, size_t count) {
    if (count * sizeof(T) < kHugePage) return std::allocator<T>().deallocate(data, count);
    munmap(data, count * sizeof(T));
  }

  bool operator==(const InHugePages&) const { return true; }
  bool operator!=(const InHugePages&) const { return false; }
};

}  // namespace kps

#include "tables/column.h"

#include <sys/mman.h>

#include <algorithm>
#include <fstream>
#include <new>
#include <optional>
#include <string>

#include "tables/pages.h"

namespace kps {
namespace {

constexpr uint64_t kMostGrowth = 32 << 20;
constexpr int64_t kSpare = 128 << 20;  // For the rest of this process, and for other servers here.

// The number after `label`, or the file's first word.
std::optional<int64_t> number_in(const std::string& path, const std::string& label = "") {
  std::ifstream file(path);
  for (std::string word; !label.empty() && file >> word && word != label;) continue;
  int64_t number;
  return file >> number ? std::optional(number) : std::nullopt;
}

// The least that the machine and any control group above this process have left.
int64_t available_bytes() {
  int64_t least = number_in("/proc/meminfo", "MemAvailable:").value_or(INT64_MAX >> 10) << 10;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool is_v1 = line.find(":memory:") != line.npos;
    if (!is_v1 && line.find("0::") != 0) continue;
    for (std::string group = line.substr(line.find('/')) + "/"; !group.empty();) {
      group.resize(group.rfind('/'));
      const std::string files = (is_v1 ? "/sys/fs/cgroup/memory" : "/sys/fs/cgroup") + group;
      const auto read = [&](const char* v1, const char* v2) {
        return number_in(files + "/memory." + (is_v1 ? v1 : v2));
      };
      const auto cached = [&](const std::string& kind) {
        return number_in(files + "/memory.stat", (is_v1 ? "total_" : "") + kind).value_or(0);
      };
      const auto limit = read("limit_in_bytes", "max"), used = read("usage_in_bytes", "current");
      if (!limit || !used || *limit - *used >= least) continue;
      least = std::min(least, *limit - *used + cached("inactive_file") + cached("active_file"));
    }
  }
  return least;
}

}  // namespace

void Column::reset(uint64_t width) {
  if (data_) munmap(data_, bytes_);
  data_ = nullptr;
  bytes_ = 0;
  width_ = width;
}

void Column::reserve(uint64_t rows) {
  const uint64_t needed = rows * width_ * sizeof(float);
  if (needed <= bytes_) return;
  const uint64_t unit = needed < 4 * kHugePage ? 64 << 10 : kHugePage;
  const uint64_t bytes = (needed + std::min(needed / 8, kMostGrowth) + unit - 1) / unit * unit;
  if (bytes >= kHugePage && available_bytes() < int64_t(bytes - bytes_) + kSpare) {
    throw std::bad_alloc();
  }
  void* const data =
      data_ ? mremap(data_, bytes_, bytes, MREMAP_MAYMOVE)
            : mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  if (unit == kHugePage) madvise(data, bytes, MADV_HUGEPAGE);
  data_ = static_cast<float*>(data);
  bytes_ = bytes;
}

}  // namespace kps

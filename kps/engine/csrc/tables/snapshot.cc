#include "tables/snapshot.h"

#include <fcntl.h>
#include <unistd.h>

namespace kps {
namespace {

Failure unreadable(const std::string& why) {
  return {KPS_CONFIG, text("The saved rows of a table cannot be read: ", why, ".")};
}

void close_and_free(int* file) {
  close(*file);
  delete file;
}

}  // namespace

Snapshot::Snapshot(int file, kps_table& table)
    : file_(new int(fcntl(file, F_DUPFD_CLOEXEC, 0)), close_and_free),
      width_(table.width),
      buckets_(buckets_of(table)) {
  const uint64_t size = lseek(file, 0, SEEK_END);
  size_t complete = 0;
  std::vector<Entry> entries;
  for (uint64_t at = 0; at < size;) {
    kps_block head;
    read_at(at, &head, sizeof head);
    at += sizeof head;
    const uint64_t rest = checked_size(head, table, size - at);
    entries.resize(head.entries);
    read_at(at, entries.data(), entries.size() * sizeof(Entry));
    for (uint32_t i = 0; i < head.entries; i += kPageEntries) {
      buckets_[head.bucket].push_back(
          {entries[i].key, at + i * sizeof(Entry), at + head.entries * sizeof(Entry),
           std::min(kPageEntries, head.entries - i), head.rows, uint32_t(stride_of(head))});
    }
    at += rest;
    if (head.step > 0) table.seed = head.seed;
    complete += (head.flags & KPS_LAST_BLOCK) != 0;
  }
  if (complete != buckets_.size()) throw unreadable("some are missing");
}

bool Snapshot::read(int64_t key, float* row) const {
  const std::vector<Page>& pages = buckets_[bucket_of(key, buckets_.size())];
  const auto begins_before = [&](const Page& page) { return page.first_key <= key; };
  const auto next = std::partition_point(pages.begin(), pages.end(), begins_before);
  if (next == pages.begin()) return false;
  const Page& page = next[-1];
  Entry entries[kPageEntries], *const end = entries + page.entries;
  read_at(page.entries_at, entries, page.entries * sizeof(Entry));
  const Entry* entry = std::partition_point(entries, end, [&](Entry& e) { return e.key < key; });
  if (entry == end || entry->key != key || !entry->has_row()) return false;
  if (entry->row() >= page.rows) throw unreadable("they are damaged");
  read_at(page.rows_at + sizeof(float) * entry->row() * page.stride, row, sizeof(float) * width_);
  return true;
}

void Snapshot::read_at(uint64_t offset, void* data, uint64_t bytes) const {
  const ssize_t count = bytes ? pread(*file_, data, bytes, offset) : 0;
  if (count < 0) throw unreadable(describe_errno(errno));
  if (uint64_t(count) < bytes) throw unreadable("they are damaged");
}

}  // namespace kps

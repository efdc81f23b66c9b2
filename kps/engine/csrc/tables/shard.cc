#include "tables/shard.h"

#include <cmath>
#include <tuple>

namespace kps {
namespace {

constexpr size_t kAhead = 16;  // How many keys' memory is asked for before it is needed.
constexpr uint64_t kBlockBytes = 4 << 20;

template <typename Head>
auto name_of(const Head& head) {
  return std::tuple(head.generation, head.round, head.number);
}

}  // namespace

Shard::Shard(const kps_table& table) : table_(table) {
  const int count = buckets_of(table);
  for (int i = 0; i < count; ++i) {
    buckets_.emplace_back(table.max_rows / count + (i < table.max_rows % count));
  }
  values_.reset(table.width);
}

uint64_t Shard::bytes() const {
  return uint64_t(made_) * table_.width * (1 + slots_of(optimizer_)) * sizeof(float);
}

kps_holding Shard::holding() const {
  kps_holding holding{table_, last_, step_, changed_, {}};
  for (size_t i = 0; i < KPS_BUCKETS; ++i) {
    holding.rows[i] = i < buckets_.size() && holds(i) ? int64_t(buckets_[i].rows()) : -1;
  }
  return holding;
}

Bucket& Shard::held(int bucket) {
  if (holds(bucket)) return buckets_[bucket];
  throw Failure(KPS_INTERNAL, text("A server lacks its part of the table '", table_.name, "'."));
}

Bucket& Shard::bucket_for(int64_t key) { return held(bucket_of(key, buckets_.size())); }

void Shard::pull(Unpacker& in, Packer& out) {
  const std::vector<int64_t> keys = in.take_keys(table_);
  const size_t count = keys.size(), width = table_.width;
  out.put(PullHead{table_.seed, step_, changed_});
  if (!changed_) return;
  uint8_t* found = out.add<uint8_t>(count);
  std::vector<const float*> rows;
  for (size_t i = 0; i < count; ++i) {
    if (i + kAhead < count) bucket_for(keys[i + kAhead]).index().prefetch(keys[i + kAhead]);
    const Entry* entry = bucket_for(keys[i]).index().find(keys[i]);
    if ((found[i] = entry && entry->has_row())) rows.push_back(values_[entry->row()]);
  }
  float* values = out.add<float>(rows.size() * width);
  for (size_t i = 0; i < rows.size(); ++i) {
    for (size_t j = 0; j < width && i + kAhead < rows.size(); j += 16) {
      __builtin_prefetch(rows[i + kAhead] + j);
    }
    copy_row(rows[i], width, values + i * width);
  }
}

void Shard::push(int rank, uint64_t seed, Unpacker in) {
  pushes_.insert_or_assign(rank, Push{seed, std::move(in)});
}

void Shard::commit(const kps_commit& commit) {
  std::vector<std::pair<const PushHead*, Push>> parts;  // In rank order.
  double total = 0;
  for (auto& [rank, push] : pushes_) {
    Push part = push;
    const PushHead* head = part.data.take<PushHead>();
    if (name_of(*head) != name_of(commit)) continue;
    parts.emplace_back(head, std::move(part));
    total += head->count;
  }
  if (parts.empty()) return;
  pushes_.clear();
  // The one worker that had completed this update was lost, and the others have made it again.
  const bool is_repeated = last_.optimizer && last_.generation != commit.generation &&
                           last_.iteration == commit.iteration;
  if (!is_repeated) check_optimizer(commit);
  last_ = commit;
  if (is_repeated) return;
  if (step_ == 0) table_.seed = parts[0].second.seed;
  merged_.clear(table_.width);
  for (auto& [head, part] : parts) {
    const std::vector<int64_t> keys = part.data.take_keys(table_);
    const uint32_t* seen = table_.min_count > 1 ? part.data.take<uint32_t>(keys.size()) : nullptr;
    const float* gradients = part.data.take<float>(keys.size() * table_.width);
    const double share = std::isinf(total) ? 1.0 / parts.size() : head->count / total;
    merged_.add(merged_.numbers_of(keys), seen, gradients, share);
  }
  apply(commit);
}

void Shard::check_optimizer(const kps_commit& commit) const {
  const bool goes_on =
      commit.optimizer == optimizer_ && (!last_.optimizer || commit.iteration > last_.iteration);
  if (goes_on || commit.iteration == 0 || slots_of(optimizer_) == 0) return;
  throw Failure(KPS_CONFIG,
                text("The table '", table_.name,
                     "' holds the state of another optimizer than the one that is updating it.\n  "
                     "Train it with one optimizer, or compile with a new one to start afresh."));
}

void Shard::apply(const kps_commit& commit) {
  const std::vector<int64_t>& keys = merged_.keys;
  changed_ = true;
  ++step_;
  if (commit.iteration == 0 || commit.optimizer != optimizer_) {
    use_optimizer(commit.optimizer);
    for (Bucket& bucket : buckets_) bucket.whole_since = step_;
  }
  make_room(keys.size());
  std::vector<Target> targets;
  for (size_t i = 0; i < keys.size(); ++i) {
    if (i + kAhead < keys.size()) bucket_for(keys[i + kAhead]).index().prefetch(keys[i + kAhead]);
    Bucket& bucket = bucket_for(keys[i]);
    Entry& entry = bucket.index().insert(keys[i]);
    uint32_t place = entry.place;
    if (!entry.has_row()) {
      const uint64_t seen = uint64_t(place & ~Entry::kCounter) + merged_.seen[i];
      place = seen < uint64_t(table_.min_count) ? Entry::kCounter + seen : new_row() + 1;
      if (place < Entry::kCounter) write_first_row(table_, keys[i], values_[place - 1]);
    }
    bucket.set(entry, place, step_);
    if (!entry.has_row()) continue;
    targets.push_back({values_[entry.row()], slots_[entry.row()], merged_.row(i)});
  }
  optimize(commit, table_.width, targets.data(), targets.size());
  evict(step_);
}

void Shard::write(Unpacker& in) {
  const std::vector<int64_t> keys = in.take_keys(table_);
  const uint64_t count = keys.size(), width = table_.width;
  const float* rows = in.take<float>(count * width);
  changed_ = true;
  make_room(count);
  for (size_t i = 0; i < count; ++i) {
    if (i + kAhead < count) bucket_for(keys[i + kAhead]).index().prefetch(keys[i + kAhead]);
    Bucket& bucket = bucket_for(keys[i]);
    Entry& entry = bucket.index().insert(keys[i]);
    bucket.set(entry, entry.has_row() ? entry.place : new_row() + 1, step_ + 1);
    std::copy_n(rows + i * width, width, values_[entry.row()]);
  }
  if (!evict(step_ + 1)) return;
  throw Failure(KPS_CONFIG,
                text("The table '", table_.name, "' cannot keep all the rows that were ",
                     "written to it, with max_rows=", table_.max_rows,
                     ".\n  Give it a tenth more room than you write."));
}

void Shard::get(const kps_order& order, Packer& out) {
  Bucket& bucket = held(order.bucket);
  const std::vector<int64_t>& keys =
      bucket.changed_since(bucket.whole_since > order.since ? -1 : order.since);
  const int optimizer = order.flags & KPS_VALUES_ONLY ? int{KPS_NO_OPTIMIZER} : optimizer_;
  const uint64_t width = table_.width, stride = width * (1 + slots_of(optimizer));
  const auto first = std::lower_bound(keys.begin(), keys.end(), order.from);
  const auto most = 1 + kBlockBytes / (sizeof(Entry) + stride * sizeof(float));
  const auto end = first + std::min<uint64_t>(most, keys.end() - first);
  std::vector<Entry> entries;
  std::vector<uint32_t> rows;
  for (auto key = first; key != end; ++key) {
    Entry& entry = entries.emplace_back(*bucket.index().find(*key));
    if (!entry.has_row()) continue;
    rows.push_back(entry.row());
    entry.place = rows.size();
  }
  const uint32_t flags = (first == keys.begin()) * KPS_FIRST_BLOCK |
                         (end == keys.end()) * KPS_LAST_BLOCK |
                         (keys.size() == bucket.index().size()) * KPS_WHOLE_BUCKET;
  out.put(kps_block{KPS_BLOCK_MAGIC, flags, order.bucket, int(buckets_.size()), table_.width,
                    slots_of(optimizer), optimizer, step_, bucket.whole_since,
                    uint32_t(entries.size()), uint32_t(rows.size()), 0,
                    step_ > 0 ? table_.seed : order.table.seed, end == keys.end() ? 0 : *end});
  std::copy(entries.begin(), entries.end(), out.add<Entry>(entries.size()));
  float* to = out.add<float>(rows.size() * stride);
  for (uint32_t row : rows) {
    to = std::copy_n(slots_[row], stride - width, std::copy_n(values_[row], width, to));
  }
  if (end == keys.end()) bucket.forget_order();
}

void Shard::put(const Block& block, bool overlays) {
  const kps_block& head = block.head;
  Bucket& bucket = buckets_[head.bucket];
  const uint32_t replaces = KPS_FIRST_BLOCK | KPS_WHOLE_BUCKET;
  if (overlays && (head.flags & replaces) == replaces) drop(head.bucket);
  if (head.optimizer != optimizer_) use_optimizer(head.optimizer);
  // A checkpoint fixes the seed even of a table that has never trained.
  step_ = std::max({step_, head.step, uint32_t{overlays}});
  if (step_ > 0) table_.seed = head.seed;
  bucket.whole_since = head.whole_since;
  make_room(head.rows);
  for (const Entry* given = block.entries; given != block.entries + head.entries; ++given) {
    if (!given->place || (given->has_row() && given->row() >= head.rows)) {
      throw Failure(KPS_CONFIG, text("The saved rows of '", table_.name, "' are damaged."));
    }
    Entry& entry = bucket.index().insert(given->key);
    if (!given->has_row()) {
      if (entry.has_row()) freed_.push_back(entry.row());
      bucket.set(entry, given->place, given->step);
      continue;
    }
    bucket.set(entry, entry.has_row() ? entry.place : new_row() + 1, given->step);
    const float* row = block.row(*given);
    std::copy_n(row, head.width, values_[entry.row()]);
    std::copy(row + head.width, row + stride_of(head), slots_[entry.row()]);
  }
  bucket.evict_rows(freed_);
  bucket.is_held |= (head.flags & KPS_LAST_BLOCK) != 0;
}

void Shard::seal(const kps_commit* last) {
  changed_ = true;
  if (last) last_ = *last;
  // Frees the parts of buckets whose moves were cut short, and which then got other homes.
  for (size_t i = 0; i < buckets_.size(); ++i) {
    if (!holds(i)) drop(i);
  }
}

void Shard::use_optimizer(int optimizer) {
  optimizer_ = optimizer;
  slots_.reset(uint64_t(table_.width) * slots_of(optimizer));
  slots_.reserve(made_);
}

void Shard::make_room(uint64_t rows) {
  const uint64_t needed = made_ + rows - std::min<uint64_t>(rows, freed_.size());
  if (needed >= Entry::kCounter) throw std::bad_alloc();
  values_.reserve(needed);
  slots_.reserve(needed);
}

uint32_t Shard::new_row() {
  if (freed_.empty()) freed_.push_back(made_++);
  const uint32_t row = freed_.back();
  freed_.pop_back();
  std::fill_n(slots_[row], table_.width * slots_of(optimizer_), 0);
  return row;
}

bool Shard::evict(uint32_t step) {
  bool took_newest = false;
  for (size_t i = 0; table_.max_rows > 0 && i < buckets_.size(); ++i) {
    took_newest |= buckets_[i].evict_rows(freed_) == step;
    buckets_[i].evict_counters(step);
  }
  return took_newest;
}

}  // namespace kps

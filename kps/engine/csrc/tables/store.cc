#include "tables/store.h"

#include <tuple>

namespace kps {
namespace {

std::atomic<uint64_t> stores{0};

auto form_of(const kps_table& table) {
  return std::tuple(table.width, table.input_dim, table.max_rows, table.min_count, table.replicas);
}

}  // namespace

Store::Store(std::string owner) : number(++stores), owner_(std::move(owner)) {}

Bytes Store::serve(int rank, const Bytes& request) {
  std::lock_guard lock(mutex_);
  Packer out;
  for (Unpacker in(request); in.left() > 0;) {
    const kps_order& order = *in.take<kps_order>();
    try {
      serve(rank, order, in.take_part(order.bytes), out);
    } catch (const std::bad_alloc&) {
      throw out_of_memory(order.table);
    }
  }
  return out.bytes();
}

Shard* Store::find(const kps_order& order) {
  const auto found = shards_.find(order.table.id);
  if (found == shards_.end()) {
    if (!(order.flags & KPS_MUST_EXIST)) return nullptr;
    throw Failure(KPS_INTERNAL,
                  text(owner_, " has lost its part of the table '", order.table.name, "'."));
  }
  if (form_of(found->second.table()) != form_of(order.table)) {
    throw Failure(KPS_MISMATCH, text("Workers disagree on the arguments of the table '",
                                     order.table.name, "'.\n  Pass the same on every worker."));
  }
  return &found->second;
}

void Store::serve(int rank, const kps_order& order, Unpacker payload, Packer& out) {
  if (order.kind == KPS_ORDER_LIST) {
    for (const auto& entry : shards_) out.put(entry.second.holding());
    return;
  }
  Shard* shard = find(order);
  if (!shard && order.kind == KPS_ORDER_OPEN) {
    shard = &shards_.try_emplace(order.table.id, order.table).first->second;
    is_in_use = true;
    const size_t count = payload.left() / sizeof(int32_t);
    const int32_t* buckets = payload.take<int32_t>(count);
    for (size_t i = 0; i < count; ++i) shard->hold(buckets[i]);
  }
  if (!shard) return order.kind == KPS_ORDER_PULL ? out.put(PullHead{0, 0, false}) : void();
  switch (order.kind) {
    case KPS_ORDER_PULL: return shard->pull(payload, out);
    case KPS_ORDER_PUSH: return shard->push(rank, order.table.seed, std::move(payload));
    case KPS_ORDER_COMMIT: return shard->commit(*payload.take<kps_commit>());
    case KPS_ORDER_WRITE: return shard->write(payload);
    case KPS_ORDER_GET: return shard->get(order, out);
    case KPS_ORDER_OVERLAY: return shard->put(Block(payload, order.table), true);
    case KPS_ORDER_SEAL: return shard->seal(payload.left() ? payload.take<kps_commit>() : nullptr);
    case KPS_ORDER_FILL:
      if (shard->holds(order.bucket)) return out.put(uint8_t{1});
      if (payload.left()) shard->put(Block(payload, order.table), false);
      return;
    case KPS_ORDER_DROP:
      return order.bucket < 0 ? void(shards_.erase(order.table.id)) : shard->drop(order.bucket);
    case KPS_ORDER_RELEASE:
      shard->released_by.insert(rank);
      if (int(shard->released_by.size()) >= order.bucket) shards_.erase(order.table.id);
  }
}

Failure Store::out_of_memory(const kps_table& table) const {
  uint64_t all = 0;
  for (const auto& entry : shards_) all += entry.second.bytes();
  const auto found = shards_.find(table.id);
  const Shard* shard = found == shards_.end() ? nullptr : &found->second;
  return {KPS_INTERNAL,
          text(owner_, " is out of memory for the table '", table.name, "'. It holds ",
               shard ? shard->rows() : 0, " of its rows, in ", shard ? shard->bytes() / 1000000 : 0,
               " MB, and ", all / 1000000,
               " MB for all tables.\n  Add ps tasks or memory, or limit the table with max_rows or "
               "min_count.")};
}

}  // namespace kps

#include "tables/packing.h"

#include "tables/optimizers.h"

namespace kps {

uint64_t checked_size(const kps_block& head, const kps_table& table, uint64_t most) {
  const bool suits = head.magic == KPS_BLOCK_MAGIC && head.width == table.width &&
                     head.buckets == buckets_of(table) && 0 <= head.bucket &&
                     head.bucket < head.buckets && KPS_NO_OPTIMIZER <= head.optimizer &&
                     head.optimizer <= KPS_FTRL && head.slots == slots_of(head.optimizer);
  if (suits) {
    const uint64_t size =
        head.entries * sizeof(Entry) + padded(head.rows * stride_of(head) * sizeof(float));
    if (size <= most) return size;
  }
  throw Failure(KPS_CONFIG, text("The saved rows of '", table.name,
                                 "' are damaged, or are those of another table."));
}

Block::Block(Unpacker& from, const kps_table& table) : head(*from.take<kps_block>()) {
  checked_size(head, table, from.left());
  entries = from.take<Entry>(head.entries);
  rows = from.take<float>(head.rows * stride_of(head));
}

}  // namespace kps

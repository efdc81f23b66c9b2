#pragma once

#include <map>
#include <memory>
#include <optional>

#include "base/memory.h"

namespace kps {

// Memory for a card to work in. A forked child does not get it, so the parent's pages stay the
// ones that the card knows.
Bytes map_for_card(uint64_t size);

// Hands out pieces of one stretch of memory, the lowest first, since that is likely in the cache.
// For one thread. Its pieces may outlive it.
class Region {
 public:
  explicit Region(Bytes memory);
  // Nothing if there is no room now. The piece is free again when the last copy of it is gone.
  std::optional<Bytes> take(uint64_t size);

 private:
  struct State {
    void give_back(uint64_t offset, uint64_t size);

    Bytes memory;
    std::map<uint64_t, uint64_t> gaps;  // Sizes by offset.
  };

  const std::shared_ptr<State> state_;
};

}  // namespace kps

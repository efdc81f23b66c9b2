#include "flow/stream_state.h"

namespace kps {
namespace {

// Nobody says when a model is gone. Its residuals go once this many exchanges have done without.
constexpr uint64_t kMostIdleExchanges = 4096;

template <typename Map, typename Condition>
void erase_where(Map& map, Condition holds) {
  for (auto entry = map.begin(); entry != map.end();) {
    entry = holds(entry->second) ? map.erase(entry) : std::next(entry);
  }
}

}  // namespace

float* Residuals::of(const Match& match, int server, const Header& chunk) {
  if (!match.codec.has_feedback()) return nullptr;
  const Range share = match.share_of(plan_, server);
  Kept& kept = kept_[{match.stream, server}];
  kept.used = shares_ += chunk.offset == share.begin;
  if (kept.values.size() != share.size() / sizeof(float)) {
    kept.values.assign(share.size() / sizeof(float), 0);
    const uint64_t most = kMostIdleExchanges * plan_.shares->servers.size();
    erase_where(kept_, [&](const Kept& other) { return other.used + most < shares_; });
  }
  return kept.values.data() + (chunk.offset - share.begin) / sizeof(float);
}

Bytes Weights::part_of(const Kept& kept, const Match& match, const Header& chunk) const {
  return kept.values.slice(chunk.offset - match.share_of(plan_, plan_.self).begin, chunk.length);
}

void Weights::seed(const Match& match, const Header& chunk, const Bytes& mean) {
  const uint64_t size = match.share_of(plan_, plan_.self).size();
  Kept& kept = kept_[match.stream];
  kept.workers = match.members.size();
  kept.round = match.key.round;
  if (kept.values.size() != size) {
    kept.values = Bytes::allocate(size);
    // The last pull of a round's weights comes in the round after it.
    erase_where(kept_, [&](const Kept& other) { return other.round + 1 < match.key.round; });
  }
  part_of(kept, match, chunk).copy_from(mean);
}

void Weights::update(const Match& match, const Header& chunk, const Bytes& change) {
  const Kept& kept = kept_.at(match.stream);
  const Bytes weights = part_of(kept, match, chunk);
  reduce({match.dtype, KPS_SUM, kept.workers}, {change}, change);
  reduce({match.dtype, KPS_SUM}, {weights, change}, weights);
  change.copy_from(weights);
}

}  // namespace kps

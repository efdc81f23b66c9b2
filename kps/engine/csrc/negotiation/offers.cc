#include "negotiation/offers.h"

#include <utility>

#include "base/serial.h"
#include "transport/plan.h"

namespace kps {

Offers::Set Offers::add(uint64_t id, int from, Offer offer, size_t expected) {
  Open& open = open_[id];
  const bool differs = !open.set.empty() && open.set.begin()->second.digest != offer.digest;
  if (differs && !std::exchange(open.is_disputed, true)) {
    transport_.tell(kNegotiator, Type::kDispute, encode(Recall{offer.group, id}));
  }
  open.set.emplace(from, std::move(offer));
  if (open.set.size() < expected || open.is_disputed) return {};
  return std::move(open_.extract(id).mapped().set);
}

void Offers::remove(uint64_t id, int from) {
  const auto open = open_.find(id);
  if (open == open_.end()) return;
  open->second.set.erase(from);
  if (open->second.set.empty()) open_.erase(open);
}

}  // namespace kps

#include "negotiation/offerer.h"

#include <cmath>
#include <utility>

#include "base/serial.h"
#include "exchange/match.h"

namespace kps {
namespace {

// An exchange up to this size is not worth dividing, and its data goes with the offer.
constexpr uint64_t kSmall = 8 << 10;
constexpr uint64_t kLeastShare = 1 << 10;
// Bounds what relays hold for a worker that runs ahead.
constexpr uint64_t kSmallInFlight = 1 << 20;
// So few workers on one host each sum a small exchange, which spares it the way back.
constexpr int kMostForEach = 8;
// Bounds the size of a Progress.
constexpr size_t kMostNames = 1024;

uint64_t digest_of(const SecretKey& secret, Announce& announce, Offer& offer) {
  Writer all;
  all(announce.key, announce.title, announce.op, announce.dtype, announce.argument, announce.codec,
      announce.on_device, offer.total, offer.sizes, offer.stream, offer.parties, offer.holdings);
  for (TensorInfo& tensor : announce.tensors) all(tensor.form);
  return siphash(secret, all.written()) | 1;
}

}  // namespace

// The negotiator does not compress a small one either.
bool Offerer::compresses(const Announce& announce) const {
  return announce.codec.saves() && !announce.is_small(members_) &&
         plan_.hosts_of(announce.among()) > 1;
}

bool Offerer::needs_forecast(const Announce& announce) const {
  return announce.has_own_size() || (announce.codec.has_feedback() && compresses(announce));
}

// A GPU's token has no bytes, and so gets its place in the negotiator's order.
bool Offerer::would_others_offer(const Announce& announce) const {
  if (recalled_ || announce.among().size() == 1) return false;
  if (needs_forecast(announce)) return forecasts_.covers(announce);
  if (announce.has_a_part_for_each() && announce.is_small(members_)) return false;
  return announce.bytes > 0 && (reduces(announce.op) || announce.op == KPS_BROADCAST ||
                                announce.op == KPS_ALLTOALL || announce.is_even());
}

std::optional<Offer> Offerer::terms_of(const Announce& announce) const {
  if (next_.size() >= kMostNames && !next_.count(announce.key.name) && announce.parties.empty()) {
    return {};
  }
  Offer offer;
  offer.op = announce.op;
  offer.dtype = announce.dtype;
  offer.total = announce.bytes;
  offer.group = group_;
  offer.parties = announce.parties;
  offer.scatters = announce.scatters();
  offer.holdings = announce.holdings;
  if (announce.op == KPS_BROADCAST) {
    const int first = plan_.members_of(announce.among())[0];
    offer.root = announce.argument == KPS_FIRST_PRESENT ? first : announce.argument;
  }
  if (needs_forecast(announce)) {
    std::optional<std::vector<Size>> sizes = forecasts_.sizes(announce);
    if (!sizes) return {};
    offer.sizes = std::move(*sizes);
  } else if (announce.has_a_part_for_each()) {
    offer.sizes = {{announce.bytes, announce.rows, announce.splits}};
  }
  if (gathers(announce.op) || announce.op == KPS_ALLTOALL) {
    offer.total = 0;
    for (const Size& size : offer.sizes) offer.total += size.bytes;
    if (offer.sizes.size() == 1) offer.total *= plan_.count_of(announce.among());
  }
  if (compresses(announce)) {
    if (!announce.encodable) return {};
    offer.codec = announce.codec;
    if (offer.codec.has_feedback()) offer.stream = forecasts_.stream(announce);
  } else if (offer.sizes.empty() && offer.holdings.empty()) {
    offer.sole_server = sole_server_for(announce);
    offer.is_for_each = 1 < members_ && members_ <= kMostForEach && reduces(offer.op) &&
                        offer.total <= kSmall && offer.parties.empty() &&
                        shares_->servers == plan_.members_of(group_) && plan_.hosts_of(group_) == 1;
  }
  return offer;
}

// The servers take turns.
int Offerer::sole_server_for(const Announce& announce) const {
  const size_t servers = shares_->servers.size();
  if (announce.bytes > std::max(kSmall, kLeastShare * servers)) return -1;
  const uint64_t turn = siphash(plan_.key, announce.key.name) % servers + announce.key.round;
  return shares_->servers[(turn + announce.key.count) % servers];
}

uint64_t Offerer::id_of(const Key& key) const {
  return siphash(plan_.key, encode(key).view()) >> 2 | id_bits_;
}

std::optional<std::pair<uint64_t, Offer>> Offerer::open(const std::shared_ptr<Exchange>& exchange) {
  Announce& announce = exchange->announce;
  if (!would_others_offer(announce)) return {};
  const Key& key = announce.key;
  const uint64_t id = id_of(key);
  if (disputed_.erase(id)) return {};
  std::optional<Offer> offer = terms_of(announce);
  if (!offer) {
    transport_.tell(kNegotiator, Type::kDispute, encode(Recall{group_, id}));
    return {};
  }
  if (announce.parties.empty()) ++(next_[key.name] = key).count;
  offer->digest = announce.digest = digest_of(plan_.key, announce, *offer);
  offer->timeout = announce.timeout;
  offer->priority = announce.priority;
  offer->voices = {{announce.count, announce.weight}};
  if (offer->sole_server < 0) offer->nonce = nonce_of(key);
  if (plan_.tracing) offer->title = key.name.c_str()[0] ? key.name.c_str() : announce.title;
  const bool may_bring_data = offer->sole_server >= 0 && offer->total <= kSmall &&
                              data_bytes_ + offer->total <= kSmallInFlight;
  if (offer->is_for_each ||
      (may_bring_data &&
       plan_.relay_for(offer->sole_server, plan_.tasks[plan_.self].host) != plan_.self)) {
    offer->data.resize(offer->total);
    Bytes(offer->data.data(), offer->total).copy_from(exchange->input);
    data_bytes_ += offer->total;
  }
  open_[id] = {exchange, offer->data.size()};
  return std::pair(id, std::move(*offer));
}

void Offerer::on_done(uint64_t id) {
  const Open done = std::move(open_.extract(id).mapped());
  data_bytes_ -= done.data_bytes;
  if (done.announced) {
    transport_.tell(negotiator_, Type::kRetract, encode(done.exchange->announce.key));
  }
}

std::pair<uint64_t, std::shared_ptr<Exchange>> Offerer::withdraw(const Key& key) {
  const uint64_t id = open_.empty() ? 0 : id_of(key);
  if (!open_.count(id)) return {};
  Open open = std::move(open_.extract(id).mapped());
  data_bytes_ -= open.data_bytes;
  return {id, std::move(open.exchange)};
}

// In the order of their starts, since the negotiator reports the oldest wait.
void Offerer::announce_older_than(double time) {
  std::vector<const Exchange*> due;
  for (auto& [id, open] : open_) {
    if (open.exchange->since >= time || std::exchange(open.announced, true)) continue;
    due.push_back(open.exchange.get());
  }
  std::sort(due.begin(), due.end(), [](auto* a, auto* b) { return a->since < b->since; });
  for (const Exchange* exchange : due) {
    transport_.tell(negotiator_, Type::kAnnounce, encode(exchange->announce));
  }
}

void Offerer::recall(uint64_t id) {
  const auto open = open_.find(id);
  if (open == open_.end()) {
    if (disputed_.size() >= kMostNames) disputed_.clear();  // Most are over by now.
    disputed_.insert(id);
  } else if (!std::exchange(open->second.announced, true)) {
    transport_.tell(negotiator_, Type::kAnnounce, encode(open->second.exchange->announce));
  }
}

void Offerer::recall() {
  recalled_ = true;
  announce_older_than(INFINITY);
}

void Offerer::report_progress() {
  recall();
  Progress progress{group_, {}};
  for (const auto& entry : next_) progress.next.push_back(entry.second);
  transport_.tell(negotiator_, Type::kProgress, encode(progress));
}

void Offerer::end_round() {
  recalled_ = false;
  next_.clear();
}

}  // namespace kps

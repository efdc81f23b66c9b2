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
// Bounds the size of a Progress.
constexpr size_t kMostNames = 1024;

uint64_t digest_of(const SecretKey& secret, Announce& announce) {
  Writer all;
  all(announce.key, announce.title, announce.op, announce.dtype, announce.argument, announce.bytes);
  for (TensorInfo& tensor : announce.tensors) all(tensor.form);
  return siphash(secret, all.written()) | 1;
}

}  // namespace

// A codec needs the negotiator: it keeps state, and is only used if everybody's data suits it. So
// does a scatter, whose chunks end where its parts do.
bool Offerer::can_offer(const Announce& announce) const {
  return !recalled_ && reduces(announce.op) && announce.bytes > 0 && !announce.codec &&
         !announce.on_device && announce.parties.empty() && !announce.scatters() &&
         (next_.size() < kMostNames || next_.count(announce.key.name));
}

uint64_t Offerer::id_of(const Key& key) const {
  return siphash(plan_.key, encode(key).view()) | kOffered;
}

std::pair<uint64_t, Offer> Offerer::open(const std::shared_ptr<Exchange>& exchange) {
  Announce& announce = exchange->announce;
  const Key& key = announce.key;
  ++(next_[key.name] = key).count;
  Offer offer;
  offer.digest = announce.digest = digest_of(plan_.key, announce);
  offer.op = announce.op;
  offer.dtype = announce.dtype;
  offer.priority = announce.priority;
  offer.total = announce.bytes;
  offer.window = announce.window;
  offer.counts = {announce.count};
  if (plan_.tracing) offer.title = key.name.empty() ? announce.title : key.name;
  if (offer.total <= std::max(kSmall, kLeastShare * plan_.servers.size())) {  // They take turns.
    const uint64_t turn = siphash(plan_.key, key.name) % plan_.servers.size() + key.round;
    offer.sole_server = plan_.servers[(turn + key.count) % plan_.servers.size()];
  }
  if (offer.total <= kSmall && plan_.workers_beside(plan_.self).size() > 1 &&
      data_bytes_ + offer.total <= kSmallInFlight) {
    offer.data.resize(offer.total);
    Bytes(offer.data.data(), offer.total).copy_from(exchange->input);
    data_bytes_ += offer.total;
  }
  const uint64_t id = id_of(key);
  open_[id] = {exchange, offer.sole_server, offer.data.size()};
  return {id, std::move(offer)};
}

void Offerer::send(uint64_t id, const Offer& offer) { to_relays(Type::kOffer, id, encode(offer)); }

void Offerer::to_relays(Type type, uint64_t id, const Bytes& payload) {
  const Open& open = open_.at(id);
  const int host = plan_.tasks[plan_.self].host;
  std::vector<int> relays;
  for (int server : open.sole_server < 0 ? plan_.servers : std::vector{open.sole_server}) {
    const bool has_share =
        open.sole_server >= 0 || plan_.range_of(server, open.exchange->announce.bytes).size() > 0;
    if (has_share) relays.push_back(plan_.relay_for(server, host));
  }
  std::sort(relays.begin(), relays.end());
  relays.erase(std::unique(relays.begin(), relays.end()), relays.end());
  // This task comes last, so that the others need not wait for its work.
  const auto own = std::find(relays.begin(), relays.end(), plan_.self);
  if (own != relays.end()) std::rotate(relays.begin(), own + 1, relays.end());
  Header header = Header().as(type);
  header.exchange = id;
  for (int relay : relays) transport_.send(relay, header, payload);
}

void Offerer::on_done(uint64_t id) {
  const Open done = std::move(open_.extract(id).mapped());
  data_bytes_ -= done.data_bytes;
  if (done.announced) {
    transport_.tell(kNegotiator, Type::kRetract, encode(done.exchange->announce.key));
  }
}

std::pair<uint64_t, std::shared_ptr<Exchange>> Offerer::withdraw(const Key& key) {
  const uint64_t id = open_.empty() ? 0 : id_of(key);
  if (!open_.count(id)) return {};
  to_relays(Type::kWithdraw, id, {});
  transport_.let_go_of(id);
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
    transport_.tell(kNegotiator, Type::kAnnounce, encode(exchange->announce));
  }
}

void Offerer::recall() {
  recalled_ = true;
  announce_older_than(INFINITY);
}

void Offerer::report_progress() {
  recall();
  Progress progress;
  for (const auto& entry : next_) progress.next.push_back(entry.second);
  transport_.tell(kNegotiator, Type::kProgress, encode(progress));
}

void Offerer::end_round() {
  recalled_ = false;
  next_.clear();
}

}  // namespace kps

#include "negotiation/announcer.h"

#include <algorithm>
#include <utility>

#include "base/clock.h"
#include "base/serial.h"

namespace kps {
namespace {

// Bounds what the negotiator holds for a worker that runs ahead.
constexpr uint64_t kSmallInFlight = 1 << 20;

}  // namespace

bool Announcer::name(Exchange& exchange) {
  Announce& message = exchange.announce;
  Key& key = message.key;
  if (message.op == KPS_BARRIER) key.name.assign("\0barrier", 8);
  // It may replace the weights.
  if (message.op == KPS_BROADCAST && message.argument != KPS_FIRST_PRESENT) updates_.clear();
  if (message.op == KPS_UPDATE) {
    const auto [entry, is_first] = updates_.try_emplace(message.stream, 0);
    if (!is_first) exchange.go_alone(++entry->second);
  } else if (message.op == KPS_PULL) {
    if (!earlier_updates_.count(message.stream)) {
      exchange.keep_input();
      exchange.finish(KPS_DONE);
      return false;
    }
    exchange.go_alone(1);
  }
  if (message.update != 0) {
    key = {round_, text(key.name, '\0', "alone ", plan_.self), lone_count_++};
  } else if (message.is_poll()) {  // Not counted, since the others may not come to it.
    key = {round_, text(key.name, '\0', "poll"), 0, key.group};
  } else if (message.parties.empty()) {
    key.round = round_;
    key.count = counts_[key.name]++;
  }
  return true;
}

void Announcer::adopt(std::shared_ptr<Exchange> exchange) {
  const Key& key = exchange->announce.key;
  announced_[key] = std::move(exchange);
}

void Announcer::announce(const std::shared_ptr<Exchange>& exchange) {
  Announce& message = exchange->announce;
  announced_[message.key] = exchange;
  const uint64_t bytes = message.bytes;
  const bool only_receives = message.op == KPS_BROADCAST && message.argument != plan_.self &&
                             message.argument != KPS_FIRST_PRESENT && message.holdings.empty();
  const bool small = message.op < KPS_UPDATE &&
                     message.is_small(plan_.count_of(message.key.group)) &&
                     small_bytes_ + bytes <= kSmallInFlight;
  message.has_data = only_receives || small || bytes == 0 || message.op == KPS_BARRIER ||
                     message.op == KPS_ALIKE || message.is_poll();
  if (message.has_data && !only_receives) {
    message.data.resize(bytes);
    Bytes(message.data.data(), bytes).copy_from(exchange->input);
    small_bytes_ += bytes;
  }
  transport_.tell(plan_.negotiator_of(message.key.group), Type::kAnnounce, encode(message));
  if (!message.is_last_words() || plan_.self == kNegotiator) return;
  small_bytes_ -= std::exchange(message.data, {}).size();
  announced_.erase(message.key);
  exchange->keep_input();
  exchange->finish(KPS_DONE);
}

const Announce* Announcer::announced(const Key& key) const {
  const auto found = announced_.find(key);
  return found == announced_.end() ? nullptr : &found->second->announce;
}

std::shared_ptr<Exchange> Announcer::on_match(const Match& match) {
  const auto is_self = [&](const Member& member) { return member.rank == plan_.self; };
  if (std::none_of(match.members.begin(), match.members.end(), is_self)) return nullptr;
  const std::shared_ptr<Exchange> exchange = announced_.at(match.key);
  small_bytes_ -= std::exchange(exchange->announce.data, {}).size();
  exchange->members = match.members;
  if (timeline_.on()) timeline_.note(kWaiting, match.title, exchange->since, now(), match.total);
  exchange->since = now();

  // It stays among the announced through all that can throw, so that a failure finds it.
  if (match.ruling == kGoDense) {
    exchange->go_dense();
    announce(exchange);
  } else if (match.ruling == kCancelled) {
    exchange->keep_input();
    // The servers never got these weights.
    if (exchange->announce.update == 0) updates_.erase(exchange->announce.stream);
  } else {
    exchange->make_room(match, plan_.self);
  }
  announced_.erase(match.key);
  if (match.op == KPS_BARRIER) {
    ++round_;
    counts_.clear();
    earlier_updates_ = std::exchange(updates_, {});
  }
  if (match.ruling == kAnswered) exchange->finish(KPS_DONE);
  if (match.ruling == kCancelled) exchange->finish(KPS_CANCELLED);
  return match.ruling == kChunked ? exchange : nullptr;
}

std::vector<std::shared_ptr<Exchange>> Announcer::pending() const {
  std::vector<std::shared_ptr<Exchange>> all;
  for (const auto& entry : announced_) all.push_back(entry.second);
  return all;
}

}  // namespace kps

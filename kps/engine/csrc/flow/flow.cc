#include "flow/flow.h"

#include <algorithm>
#include <utility>

#include "base/serial.h"

namespace kps {

Flow::Flow(const Plan& plan, Transport& transport, std::function<void(uint64_t)> on_done)
    : plan_(plan),
      transport_(transport),
      timeline_(plan, transport),
      wide_(plan, transport, timeline_, on_done),
      on_host_(plan, transport, timeline_, on_done) {}

void Flow::offer(const Shared& match, Offer offer, Tensors own) {
  Route& route = route_of(match->id);
  offer.window = window();
  route.worker.run(match, std::move(own));
  if (to_other_relays(*match, Type::kOffer, [&] { return encode(offer); })) {
    note_progress();
    route.relay.on_offer(plan_.self, match->id, std::move(offer));
  }
}

void Flow::run(const Shared& match, std::optional<Tensors> own) {
  note_progress();
  Route& route = route_of(match->id);
  last_ids_[match->id >> kCountBits] = match->id;
  if (own) route.worker.run(match, std::move(*own));
  route.relay.on_match(match);
  route.server.on_match(match);
  for (const auto& [peer, header, memory] : std::exchange(early_, {})) {
    on_frame(peer, header, memory);
  }
}

void Flow::withdraw(const Match& match) {
  Route& route = route_of(match.id);
  if (to_other_relays(match, Type::kWithdraw, [] { return Bytes(); })) {
    route.relay.on_withdraw(plan_.self, match.id);
  }
  transport_.let_go_of(match.id);
  route.worker.drop(match.id);
}

// This task comes last, so that the others need not wait for its work.
bool Flow::to_other_relays(const Match& match, Type type, const std::function<Bytes()>& make) {
  const int host = plan_.tasks[plan_.self].host;
  std::vector<int> relays;
  for (int server : match.shares->servers) {
    if (match.is_for_each || match.share_of(plan_, server).size() > 0) {
      relays.push_back(plan_.relay_for(server, host));
    }
  }
  std::sort(relays.begin(), relays.end());
  relays.erase(std::unique(relays.begin(), relays.end()), relays.end());
  const auto own = std::find(relays.begin(), relays.end(), plan_.self);
  const bool is_relay = own != relays.end();
  if (is_relay) {
    std::rotate(relays.begin(), own + 1, relays.end());
    relays.pop_back();
  }
  Header header = Header().as(type);
  header.exchange = match.id;
  const Bytes payload = relays.empty() ? Bytes() : make();
  for (int relay : relays) transport_.send(relay, header, payload);
  return is_relay;
}

Bytes Flow::landing(const Header& header) {
  Route& route = route_of(header.exchange);
  return header.type == Type::kPush ? route.server.landing(header) : route.relay.landing(header);
}

void Flow::on_frame(int peer, const Header& header, Bytes payload) {
  note_progress();
  if ((header.type == Type::kGrant || header.type == Type::kFetch) &&
      !(header.exchange & kOffered) && header.exchange > last_ids_[header.exchange >> kCountBits]) {
    early_.emplace_back(peer, header, std::move(payload));
    return;
  }
  Route& route = route_of(header.exchange);
  switch (header.type) {
    case Type::kOffer: return route.relay.on_offer(peer, header.exchange, decode<Offer>(payload));
    case Type::kWithdraw: return route.relay.on_withdraw(peer, header.exchange);
    case Type::kHostOffer:
      return route.server.on_offer(peer, header.exchange, decode<Offer>(payload));
    case Type::kHostWithdraw: return route.server.on_withdraw(peer, header.exchange);
    case Type::kGrant: return route.relay.on_grant(peer, header);
    case Type::kFetch: return route.worker.on_fetch(peer, header, payload);
    case Type::kFilled: return route.relay.on_filled(header);
    case Type::kPush: return route.server.on_push(peer, header, std::move(payload));
    case Type::kResult: return route.relay.on_result(header, payload);
    case Type::kDeliver: return route.worker.on_deliver(peer, header, payload);
    case Type::kTaken: return route.relay.on_taken(header);
    case Type::kCopy: return route.worker.on_copy(header, payload);
    default:
      throw Failure(KPS_INTERNAL, text(plan_.who(peer), " sent a frame of unknown type."), peer);
  }
}

// The negotiator times the wait for a verdict, and heartbeats the peers. This covers the rest.
void Flow::tick() {
  const double patience = std::max(plan_.stall_timeout, wide_.relay.longest_timeout());
  if (!(wide_.is_passing_data() || on_host_.is_passing_data()) ||
      running_time() - progressed_ <= patience + plan_.peer_timeout) {
    return;
  }
  throw Failure(KPS_DEADLINE, text("No data reached ", plan_.who(plan_.self), " for ", patience,
                                   " s in the middle of an exchange, though its peers are alive."));
}

}  // namespace kps

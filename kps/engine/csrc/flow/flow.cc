#include "flow/flow.h"

#include <algorithm>
#include <utility>

#include "base/serial.h"

namespace kps {

Flow::Flow(const Plan& plan, Transport& transport, BlockPool& pool,
           std::function<void(uint64_t)> on_done)
    : plan_(plan),
      transport_(transport),
      timeline_(plan, transport),
      worker_(plan, transport, timeline_, pace_, std::move(on_done)),
      relay_(plan, transport, worker_, pool),
      server_(plan, transport, pool, timeline_) {}

void Flow::offer(const Shared& match, Offer offer, Tensors own) {
  offer.window = window();
  worker_.run(match, std::move(own));
  if (to_other_relays(*match, Type::kOffer, [&] { return encode(offer); })) {
    note_progress();
    relay_.on_offer(plan_.self, match->id, std::move(offer));
  }
}

void Flow::run(const Shared& match, std::optional<Tensors> own) {
  note_progress();
  last_id_ = match->id;
  if (own) worker_.run(match, std::move(*own));
  relay_.on_match(match);
  server_.on_match(match);
  for (const auto& [peer, header, memory] : std::exchange(early_, {})) {
    on_frame(peer, header, memory);
  }
}

void Flow::withdraw(const Match& match) {
  if (to_other_relays(match, Type::kWithdraw, [] { return Bytes(); })) {
    relay_.on_withdraw(plan_.self, match.id);
  }
  transport_.let_go_of(match.id);
  worker_.drop(match.id);
}

// This task comes last, so that the others need not wait for its work.
bool Flow::to_other_relays(const Match& match, Type type, const std::function<Bytes()>& make) {
  const int host = plan_.tasks[plan_.self].host;
  std::vector<int> relays;
  for (int server : plan_.servers) {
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
  return header.type == Type::kPush ? server_.landing(header) : relay_.landing(header);
}

void Flow::on_frame(int peer, const Header& header, Bytes payload) {
  note_progress();
  if ((header.type == Type::kGrant || header.type == Type::kFetch) && header.exchange > last_id_ &&
      !(header.exchange & kOffered)) {
    early_.emplace_back(peer, header, std::move(payload));
    return;
  }
  switch (header.type) {
    case Type::kOffer: return relay_.on_offer(peer, header.exchange, decode<Offer>(payload));
    case Type::kWithdraw: return relay_.on_withdraw(peer, header.exchange);
    case Type::kHostOffer: return server_.on_offer(peer, header.exchange, decode<Offer>(payload));
    case Type::kHostWithdraw: return server_.on_withdraw(peer, header.exchange);
    case Type::kGrant: return relay_.on_grant(peer, header);
    case Type::kFetch: return worker_.on_fetch(peer, header, payload);
    case Type::kFilled: return relay_.on_filled(header);
    case Type::kPush: return server_.on_push(peer, header, std::move(payload));
    case Type::kResult: return relay_.on_result(header, payload);
    case Type::kDeliver: return worker_.on_deliver(peer, header, payload);
    case Type::kTaken: return relay_.on_taken(header);
    case Type::kCopy: return worker_.on_copy(header, payload);
    default:
      throw Failure(KPS_INTERNAL, text(plan_.who(peer), " sent a frame of unknown type."), peer);
  }
}

// The negotiator times the wait for a verdict, and heartbeats the peers. This covers the rest.
void Flow::tick() {
  if ((relay_.idle() && server_.idle()) ||
      running_time() - progressed_ <= plan_.stall_timeout + plan_.peer_timeout) {
    return;
  }
  throw Failure(KPS_DEADLINE,
                text("No data reached ", plan_.who(plan_.self), " for ", plan_.stall_timeout,
                     " s in the middle of an exchange, though its peers are alive."));
}

}  // namespace kps

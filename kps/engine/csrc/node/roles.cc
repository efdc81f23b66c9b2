#include "node/roles.h"

#include <cstdio>

#include "base/clock.h"
#include "base/serial.h"

namespace kps {

// An offer that has waited this long is announced, so that the negotiator can say for what.
constexpr double kOfferSeconds = 0.2;

Roles::Roles(const Plan& plan, Listeners listeners, KeptLinks kept, Poller& poller,
             Counters& counters, Board& board, Store& store, Chores& chores)
    : plan_(plan),
      mesh_(plan, std::move(listeners), std::move(kept), poller, *this, counters),
      timeline_(plan, mesh_),
      announcer_(plan, mesh_, timeline_),
      offerer_(plan, mesh_),
      worker_(plan, mesh_, timeline_, pace_,
              [this](uint64_t id) { id& kOffered ? offerer_.on_done(id) : void(); }),
      relay_(plan, mesh_, worker_, pool_),
      server_(plan, mesh_, pool_, timeline_),
      courier_(plan, mesh_, store, chores),
      witness_(plan, mesh_, board,
               {[this] { return pending(); },
                [this] { return negotiator_ ? negotiator_->account() : "null"; }}),
      progressed_(running_time()) {
  if (plan.self == kNegotiator) negotiator_.emplace(plan, mesh_);
}

// Once connected, so that the other tasks hear why if this fails.
void Roles::start() {
  if (negotiator_ && plan_.tracing) timeline_file_.emplace(plan_);
}

void Roles::begin(const std::shared_ptr<Exchange>& exchange) {
  if (exchange->announce.op == KPS_ASK) return courier_.ask(exchange);
  if (!announcer_.name(*exchange)) return;
  Announce& announce = exchange->announce;
  witness_.note(announce);
  exchange->since = now();
  progressed_ = running_time();
  announce.window = pace_.window(mesh_.round_trip());
  if (!offerer_.can_offer(announce)) {
    if (announce.op == KPS_BARRIER || announce.is_poll()) offerer_.report_progress();
    return announcer_.announce(exchange);
  }
  const auto [id, offer] = offerer_.open(exchange);
  const auto match = std::make_shared<const Match>(plan_, id, offer);
  exchange->members = match->members;
  worker_.run(exchange, match);
  offerer_.send(id, offer);
}

Bytes Roles::landing(int, const Header& header) {
  return header.type == Type::kPush ? server_.landing(header) : relay_.landing(header);
}

void Roles::on_frame(int peer, const Header& header, Bytes payload) {
  if (header.type == Type::kSurvey) return witness_.on_survey(decode<Account>(payload));
  if (header.type == Type::kAccount) return witness_.on_account(decode<Account>(payload));
  if (header.type != Type::kTrace) progressed_ = running_time();
  if ((header.type == Type::kGrant || header.type == Type::kFetch) && header.exchange > last_id_ &&
      !(header.exchange & kOffered)) {
    early_.emplace_back(peer, header, std::move(payload));
    return;
  }
  switch (header.type) {
    case Type::kAnnounce: return negotiator_.value().on_announce(peer, decode<Announce>(payload));
    case Type::kRetract: return negotiator_.value().on_retract(decode<Key>(payload));
    case Type::kProgress: return negotiator_.value().on_progress(peer, decode<Progress>(payload));
    case Type::kRecall: return offerer_.recall();
    case Type::kOffer: return relay_.on_offer(peer, header.exchange, decode<Offer>(payload));
    case Type::kWithdraw: return relay_.on_withdraw(peer, header.exchange);
    case Type::kHostOffer: return server_.on_offer(peer, header.exchange, decode<Offer>(payload));
    case Type::kHostWithdraw: return server_.on_withdraw(peer, header.exchange);
    case Type::kCopy: return worker_.on_copy(header, payload);
    case Type::kLeave: return negotiator_.value().on_leave(peer, decode<uint8_t>(payload));
    case Type::kAsk:
    case Type::kAnswer: return courier_.on_frame(peer, header, std::move(payload));
    case Type::kMatch: return on_match(decode<Verdict>(payload));
    case Type::kGrant: return relay_.on_grant(peer, header);
    case Type::kFetch: return worker_.on_fetch(peer, header, payload);
    case Type::kFilled: return relay_.on_filled(header);
    case Type::kPush: return server_.on_push(peer, header, std::move(payload));
    case Type::kResult: return relay_.on_result(header, payload);
    case Type::kDeliver: return worker_.on_deliver(peer, header, payload);
    case Type::kTaken: return relay_.on_taken(header);
    case Type::kTrace:
      if (timeline_file_) timeline_file_->add(peer, decode<Trace>(payload));
      return;
    case Type::kNotice: gave_notice_ = peer; return;
    case Type::kStall: return void(++mesh_.counters().stalls);
    case Type::kRelease: released_ = true; return;
    case Type::kWarning:
      if (plan_.warnings) std::fprintf(stderr, "kps: %s\n", std::string(payload.view()).c_str());
      return;
    case Type::kAbort: {
      const auto reason = decode<Reason>(payload);
      throw Failure(reason.kind, reason.message, reason.culprit);
    }
    default:
      throw Failure(KPS_INTERNAL, text(plan_.who(peer), " sent a frame of unknown type."), peer);
  }
}

void Roles::on_match(Verdict verdict) {
  const auto match = std::make_shared<const Match>(plan_, std::move(verdict));
  if (auto [id, exchange] = offerer_.withdraw(match->key); exchange) {
    announcer_.adopt(std::move(exchange));
    worker_.drop(id);
  }
  if (match->op == KPS_BARRIER) offerer_.end_round();
  if (auto own = announcer_.on_match(*match)) worker_.run(std::move(own), match);
  if (match->ruling != kChunked) return;
  last_id_ = match->id;
  relay_.on_match(match);
  server_.on_match(match);
  for (const auto& [peer, header, memory] : std::exchange(early_, {}))
    on_frame(peer, header, memory);
}

std::vector<std::shared_ptr<Exchange>> Roles::pending() const {
  std::vector<std::shared_ptr<Exchange>> all = worker_.pending();
  for (const auto& exchange : announcer_.pending()) all.push_back(exchange);
  for (const auto& exchange : courier_.pending()) all.push_back(exchange);
  return all;
}

std::vector<std::shared_ptr<Exchange>> Roles::give_up() {
  std::vector<std::shared_ptr<Exchange>> all = pending();
  worker_.give_up();
  announcer_.give_up();
  offerer_.give_up();
  courier_.give_up();
  return all;
}

void Roles::leave(bool holds_tables) {
  if (!courier_.idle() || std::exchange(leaving_, true)) return;
  offerer_.report_progress();
  mesh_.tell(kNegotiator, Type::kLeave, encode(uint8_t{holds_tables}));
}

bool Roles::advance() {
  if (!mesh_.connected()) return mesh_.flush();
  if (!negotiator_ && mesh_.has_left(kNegotiator) && !released_) {
    if (is_waiting()) {
      throw Failure(KPS_PEER_LOST, text(plan_.who(kNegotiator), " has finished and left the job."),
                    kNegotiator);
    }
    released_ = leaving_;
  }
  do {
    server_.grant();
    const bool owes_nothing = !is_waiting() && relay_.idle() && server_.idle();
    if (released_ && owes_nothing && (!negotiator_ || negotiator_->outlived_the_released()) &&
        !std::exchange(said_goodbye_, true)) {
      timeline_.send();
      mesh_.say_goodbye();
    }
  } while (mesh_.flush());
  return server_.can_grant();
}

void Roles::tick() {
  mesh_.tick();
  witness_.tick();
  courier_.tick();
  offerer_.announce_older_than(now() - std::min(kOfferSeconds, plan_.stall_timeout / 10));
  if (negotiator_) negotiator_->tick();
  if (mesh_.connected()) timeline_.send();
  // The negotiator times the wait for a verdict, and heartbeats the peers. This covers the rest.
  if ((!relay_.idle() || !server_.idle()) &&
      running_time() - progressed_ > plan_.stall_timeout + plan_.peer_timeout) {
    throw Failure(KPS_DEADLINE,
                  text("No data reached ", plan_.who(plan_.self), " for ", plan_.stall_timeout,
                       " s in the middle of an exchange, though its peers are alive."));
  }
}

}  // namespace kps

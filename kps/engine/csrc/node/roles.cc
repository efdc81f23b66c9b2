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
      mesh_(plan, take_links_of(0, kept), poller, *this, counters),
      flows_(plan, std::move(listeners), kept, poller, mesh_, pool_,
             [this](uint64_t id) { id& kOffered ? offerer_.on_done(id) : void(); }),
      announcer_(plan, mesh_, flows_.first().timeline()),
      offerer_(plan, mesh_),
      courier_(plan, mesh_, store, chores),
      witness_(plan, mesh_, board,
               {[this] { return pending(); },
                [this] { return negotiator_ ? negotiator_->account() : "null"; }}) {
  if (plan.self == kNegotiator) negotiator_.emplace(plan, mesh_);
}

// Once connected, so that the other tasks hear why if this fails.
void Roles::start() {
  if (negotiator_ && plan_.tracing) timeline_file_.emplace(plan_);
  courier_.start();
}

void Roles::begin(const std::shared_ptr<Exchange>& exchange) {
  if (exchange->announce.op == KPS_ASK) return courier_.ask(exchange);
  if (!announcer_.name(*exchange)) return;
  Announce& announce = exchange->announce;
  witness_.note(announce);
  exchange->since = now();
  announce.window = flows_.first().window();
  auto offer = offerer_.open(exchange);
  if (!offer) {
    if (announce.op == KPS_BARRIER || announce.is_poll()) offerer_.report_progress();
    return announcer_.announce(exchange);
  }
  const auto match = std::make_shared<const Match>(plan_, offer->first, offer->second);
  exchange->members = match->members;
  exchange->make_room(*match, plan_.self);
  flows_.offer(match, std::move(offer->second), exchange);
}

Bytes Roles::landing(int, const Header& header) { return flows_.first().landing(header); }

void Roles::on_frame(int peer, const Header& header, Bytes payload) {
  if (is_of_flow(header.type)) return flows_.first().on_frame(peer, header, std::move(payload));
  switch (header.type) {
    case Type::kAnnounce: return negotiator_.value().on_announce(peer, decode<Announce>(payload));
    case Type::kRetract: return negotiator_.value().on_retract(decode<Key>(payload));
    case Type::kProgress: return negotiator_.value().on_progress(peer, decode<Progress>(payload));
    case Type::kDispute: return negotiator_.value().on_dispute(decode<uint64_t>(payload));
    case Type::kRecall:
      return payload.size() ? offerer_.recall(decode<uint64_t>(payload)) : offerer_.recall();
    case Type::kSurvey: return witness_.on_survey(decode<Account>(payload));
    case Type::kAccount: return witness_.on_account(decode<Account>(payload));
    case Type::kLeave: return negotiator_.value().on_leave(peer, decode<uint8_t>(payload));
    case Type::kAsk:
    case Type::kAnswer: return courier_.on_frame(peer, header, std::move(payload));
    case Type::kMatch: return on_match(decode<Verdict>(payload));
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
    flows_.withdraw(id);
  }
  if (match->op == KPS_BARRIER) offerer_.end_round();
  if (const Announce* own = announcer_.announced(match->key)) offerer_.learn(*own, *match);
  std::shared_ptr<Exchange> own = announcer_.on_match(*match);
  if (match->ruling == kChunked) flows_.run(match, std::move(own));
}

std::vector<std::shared_ptr<Exchange>> Roles::pending() const {
  std::vector<std::shared_ptr<Exchange>> all = flows_.pending();
  for (const auto& exchange : announcer_.pending()) all.push_back(exchange);
  for (const auto& exchange : courier_.pending()) all.push_back(exchange);
  return all;
}

std::vector<std::shared_ptr<Exchange>> Roles::give_up() {
  std::vector<std::shared_ptr<Exchange>> all = pending();
  flows_.give_up();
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
  flows_.read_reports();
  if (!flows_.connected()) return mesh_.flush();
  if (!negotiator_ && mesh_.has_left(kNegotiator) && !released_) {
    if (is_waiting()) {
      throw Failure(KPS_PEER_LOST, text(plan_.who(kNegotiator), " has finished and left the job."),
                    kNegotiator);
    }
    released_ = leaving_;
  }
  do {
    flows_.first().grant();
    if (released_ && !said_goodbye_ && !is_waiting() && flows_.wind_up() &&
        (!negotiator_ || negotiator_->outlived_the_released())) {
      said_goodbye_ = true;
      flows_.first().timeline().send();
      mesh_.say_goodbye();
    }
  } while (mesh_.flush());
  return flows_.first().can_grant();
}

void Roles::tick() {
  mesh_.tick();
  witness_.tick();
  courier_.tick();
  offerer_.announce_older_than(now() - std::min(kOfferSeconds, plan_.stall_timeout / 10));
  if (negotiator_) negotiator_->tick();
  if (mesh_.connected()) flows_.first().timeline().send();
  flows_.first().tick();
}

}  // namespace kps

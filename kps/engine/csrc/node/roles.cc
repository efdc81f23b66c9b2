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
      transport_(Transport::make(plan, take_links_of(0, kept), poller, *this, counters)),
      flows_(plan, std::move(listeners), kept, poller, *transport_,
             [this](const Match& match) {
               if (match.id & kOffered) side_in(match.key.group).offerer.on_done(match.id);
             }),
      courier_(plan, *transport_, store, chores),
      witness_(plan, *transport_, board,
               {[this] { return pending(); }, [this] { return negotiations_.account(); }}),
      negotiations_(plan, *transport_) {}

Roles::Side& Roles::side_in(const Ranks& group) {
  return sides_.try_emplace(group, plan_, *transport_, flows_.first().timeline(), group)
      .first->second;
}

bool Roles::is_waiting() const {
  const auto waits = [](const auto& entry) { return !entry.second.announcer.idle(); };
  return flows_.is_waiting() || !courier_.idle() ||
         std::any_of(sides_.begin(), sides_.end(), waits);
}

// Once connected, so that the other tasks hear why if this fails.
void Roles::start() {
  if (plan_.self == kNegotiator && plan_.tracing) timeline_file_.emplace(plan_);
  courier_.start();
}

void Roles::begin(const std::shared_ptr<Exchange>& exchange) {
  if (exchange->announce.op == KPS_ASK) return courier_.ask(exchange);
  Announce& announce = exchange->announce;
  auto& [announcer, offerer] = side_in(announce.key.group);
  if (!announcer.name(*exchange)) return;
  has_used_group_ |= !announce.key.group.empty();
  witness_.note(announce);
  exchange->since = now();
  announce.window = flows_.first().window();
  auto offer = offerer.open(exchange);
  if (!offer) {
    if (announce.op == KPS_BARRIER || announce.is_poll()) offerer.report_progress();
    return announcer.announce(exchange);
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
    case Type::kAnnounce: {
      Announce announce = decode<Announce>(payload);
      Negotiator& negotiator = negotiations_.of(announce.key.group);
      return negotiator.on_announce(peer, std::move(announce));
    }
    case Type::kRetract: {
      const auto key = decode<Key>(payload);
      return negotiations_.of(key.group).on_retract(key);
    }
    case Type::kProgress: {
      const auto progress = decode<Progress>(payload);
      return negotiations_.of(progress.group).on_progress(peer, progress);
    }
    case Type::kDispute: return negotiations_.on_dispute(decode<Recall>(payload));
    case Type::kRecall: {
      const auto [group, id] = decode<Recall>(payload);
      return id ? side_in(group).offerer.recall(id) : side_in(group).offerer.recall();
    }
    case Type::kBusy: return negotiations_.on_busy();
    case Type::kSurvey: return witness_.on_survey(decode<Account>(payload));
    case Type::kAccount: return witness_.on_account(decode<Account>(payload));
    case Type::kLeave: return negotiations_.on_leave(peer, decode<uint8_t>(payload));
    case Type::kAsk:
    case Type::kAnswer: return courier_.on_frame(peer, header, std::move(payload));
    case Type::kMatch: return on_match(decode<Verdict>(payload));
    case Type::kTrace:
      if (timeline_file_) timeline_file_->add(peer, decode<Trace>(payload));
      return;
    case Type::kNotice: gave_notice_ = peer; return;
    case Type::kStall: return void(++transport_->counters().stalls);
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
  auto& [announcer, offerer] = side_in(match->key.group);
  if (auto [id, exchange] = offerer.withdraw(match->key); exchange) {
    announcer.adopt(std::move(exchange));
    flows_.withdraw(id);
  }
  if (match->op == KPS_BARRIER) offerer.end_round();
  if (const Announce* own = announcer.announced(match->key)) offerer.learn(*own, *match);
  std::shared_ptr<Exchange> own = announcer.on_match(*match);
  if (match->ruling == kChunked) flows_.run(match, std::move(own));
}

std::vector<std::shared_ptr<Exchange>> Roles::pending() const {
  std::vector<std::shared_ptr<Exchange>> all = flows_.pending();
  for (const auto& entry : sides_) {
    for (const auto& exchange : entry.second.announcer.pending()) all.push_back(exchange);
  }
  for (const auto& exchange : courier_.pending()) all.push_back(exchange);
  return all;
}

std::vector<std::shared_ptr<Exchange>> Roles::give_up() {
  std::vector<std::shared_ptr<Exchange>> all = pending();
  flows_.give_up();
  for (auto& entry : sides_) {
    entry.second.announcer.give_up();
    entry.second.offerer.give_up();
  }
  courier_.give_up();
  return all;
}

void Roles::leave(bool stays) {
  if (!courier_.idle() || std::exchange(leaving_, true)) return;
  side_in({});
  for (auto& [group, side] : sides_) {
    if (plan_.place_in(group, plan_.self) >= 0) side.offerer.report_progress();
  }
  for (int negotiator : std::set{kNegotiator, plan_.workers_beside(plan_.self)[0]}) {
    transport_->tell(negotiator, Type::kLeave, encode(uint8_t{stays}));
  }
}

bool Roles::advance() {
  flows_.read_reports();
  if (!flows_.connected()) return transport_->flush();
  if (plan_.self != kNegotiator && transport_->has_left(kNegotiator) && !released_) {
    if (is_waiting()) {
      throw Failure(KPS_PEER_LOST, text(plan_.who(kNegotiator), " has finished and left the job."),
                    kNegotiator);
    }
    released_ = leaving_;
  }
  do {
    flows_.first().grant();
    if (released_ && !said_goodbye_ && !is_waiting() && flows_.wind_up() &&
        (plan_.self != kNegotiator || negotiations_.outlived_the_released())) {
      said_goodbye_ = true;
      flows_.first().timeline().send();
      transport_->say_goodbye();
    }
  } while (transport_->flush());
  return flows_.first().can_grant();
}

void Roles::tick() {
  transport_->tick();
  witness_.tick();
  courier_.tick();
  const double due = now() - std::min(kOfferSeconds, plan_.stall_timeout / 10);
  for (auto& entry : sides_) entry.second.offerer.announce_older_than(due);
  if (std::exchange(has_used_group_, false)) transport_->tell(kNegotiator, Type::kBusy);
  negotiations_.tick();
  if (transport_->connected()) flows_.first().timeline().send();
  flows_.first().tick();
}

}  // namespace kps

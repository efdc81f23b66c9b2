#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>

#include "exchange/exchange.h"
#include "negotiation/forecasts.h"
#include "transport/plan.h"
#include "transport/transport.h"

namespace kps {

// A worker's exchanges in one group that go straight to their servers, past the negotiator.
//
// No chunk of one is summed unless every worker has offered the same. So an offer that meets an
// absent worker or a mismatch only waits, with its tensors untouched. It is then announced after
// all, and the negotiator rules on it as on any other.
class Offerer {
 public:
  Offerer(const Plan& plan, Transport& transport, Ranks group)
      : plan_(plan),
        transport_(transport),
        group_(std::move(group)),
        members_(plan.count_of(group_)),
        negotiator_(plan.negotiator_of(group_)),
        shares_(plan.shares_of(group_)),
        id_bits_(kOffered | (plan.stays_on_host(group_) ? kOnHost : 0)),
        forecasts_(plan) {}

  // Returns its id and its offer, or nothing if it is to be announced.
  std::optional<std::pair<uint64_t, Offer>> open(const std::shared_ptr<Exchange>& exchange);
  void on_done(uint64_t id);
  // Takes back the exchange of this key, and returns it with its id, if it is on offer.
  std::pair<uint64_t, std::shared_ptr<Exchange>> withdraw(const Key& key);
  void learn(const Announce& own, const Verdict& verdict) { forecasts_.learn(own, verdict); }

  // Announces those that began before `time`.
  void announce_older_than(double time);
  // Announces this one, now or when it begins.
  void recall(uint64_t id);
  // Announces all, and offers no more in this round.
  void recall();
  // The same, and lets the negotiator tell which offers this worker is past.
  void report_progress();
  void end_round();
  void give_up() { open_.clear(); }

 private:
  struct Open {
    std::shared_ptr<Exchange> exchange;
    uint64_t data_bytes;  // Those that went with the offer.
    bool announced = false;
  };

  bool compresses(const Announce& announce) const;
  bool needs_forecast(const Announce& announce) const;
  bool would_others_offer(const Announce& announce) const;
  // The part of the offer that all workers must agree on, if this one can make it.
  std::optional<Offer> terms_of(const Announce& announce) const;
  int sole_server_for(const Announce& announce) const;
  uint64_t id_of(const Key& key) const;

  const Plan& plan_;
  Transport& transport_;
  const Ranks group_;
  const int members_, negotiator_;
  const std::shared_ptr<const Shares> shares_;
  const uint64_t id_bits_;
  Forecasts forecasts_;
  std::map<uint64_t, Open> open_;
  std::map<std::string, Key> next_;  // By name, for those offered in this round.
  std::set<uint64_t> disputed_;      // Some may not have begun here yet.
  uint64_t data_bytes_ = 0;
  bool recalled_ = false;
};

}  // namespace kps

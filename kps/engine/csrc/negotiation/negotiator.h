#pragma once

#include <map>
#include <optional>
#include <set>

#include "exchange/match.h"
#include "negotiation/agreement.h"
#include "negotiation/streams.h"
#include "transport/transport.h"

namespace kps {

// Decides, in one place and so the same for all, when an exchange runs and who takes part. It
// answers small exchanges itself. It hears of every exchange that waits, so it knows for whom.
class Negotiator {
 public:
  Negotiator(const Plan& plan, Transport& transport) : plan_(plan), transport_(transport) {}

  void on_announce(int rank, Announce announce);
  // It was announced while on offer, and has completed as such.
  void on_retract(const Key& key) { waiting_.erase(key); }
  // Some workers have offered this exchange, and others cannot, or not on the same terms.
  void on_dispute(uint64_t id);
  void on_progress(int rank, const Progress& progress);
  void on_leave(int rank, bool holds_tables);
  bool outlived_the_released() const;
  // Warns of stalls, and throws when one has lasted too long.
  void tick();
  // As JSON: who has left, and who waits for whom, the oldest wait first.
  std::string account() const;

 private:
  struct Waiting {
    Announcements by_rank;
    double since = 0, warned = 0;

    const Announce& first() const { return by_rank.begin()->second; }
  };

  bool is_past(int rank, const Key& key) const;
  bool has_completed(const Key& key) const;
  void add(Waiting& waiting, int rank, Announce announce);
  bool try_to_rule(const Waiting& waiting);
  void try_all();
  void rule(const Announcements& all, bool cancelled);
  void choose_stream(Verdict& verdict, const Announcements& all);
  std::string answer(const Match& match, const Announcements& all) const;
  void check_nobody_left(const Waiting& waiting) const;
  void check_stall(Waiting& waiting);
  std::vector<int> missing_from(const Waiting& waiting) const;
  bool waits_beside(int rank, const Announcements& poll) const;
  void release_the_rest();

  const Plan& plan_;
  Transport& transport_;
  std::map<Key, Waiting> waiting_;
  Waiting barrier_;  // The workers that have ended this round.
  // For each worker that has told of its progress in this round: its next keys, by name.
  std::map<int, std::map<std::string, Key>> progress_;
  std::set<uint64_t> disputed_;  // The latest, since each server may tell of one.
  std::set<int> left_;
  std::set<int> held_;  // Those of them that are not released yet.
  Streams streams_;
  bool has_weights_ = false;          // Whether the servers have been given any in this round.
  std::optional<double> done_since_;  // When the first of the held left, or saw progress.
  double done_warned_ = 0;
  uint64_t last_id_ = 0;
};

}  // namespace kps

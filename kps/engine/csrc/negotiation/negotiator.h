#pragma once

#include <map>
#include <set>

#include "exchange/match.h"
#include "negotiation/agreement.h"
#include "negotiation/streams.h"
#include "transport/transport.h"

namespace kps {

// What the negotiators of one task have in common.
struct Common {
  Streams streams;
  std::set<int> left;
  std::set<int> held;        // Those of them that are not released yet.
  bool has_weights = false;  // Whether the servers have been given any in this round.
  double ruled = 0;          // When any exchange was last ruled on.
  uint64_t verdicts = 0;     // Chunked ones.
};

inline double warning_interval(const Plan& plan) { return std::min(60.0, plan.stall_timeout / 3); }

// Decides for one group, in one place and so the same for all, when an exchange runs and who takes
// part. It answers small exchanges itself. It hears of every exchange that waits, so it knows for
// whom.
class Negotiator {
 public:
  Negotiator(const Plan& plan, Transport& transport, Common& common, Ranks group)
      : plan_(plan),
        transport_(transport),
        common_(common),
        group_(std::move(group)),
        members_(plan.members_of(group_)) {}

  void on_announce(int rank, Announce announce);
  // It was announced while on offer, and has completed as such.
  void on_retract(const Key& key) { waiting_.erase(key); }
  void on_progress(int rank, const Progress& progress);
  void on_leave();  // Some worker has.
  // Warns of stalls, and throws when one has lasted too long.
  void tick();
  // As JSON: who waits for whom, the oldest wait first.
  std::vector<std::string> waits() const;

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
  bool check_owners(const Waiting& waiting) const;
  void check_stall(Waiting& waiting);
  std::vector<int> missing_from(const Waiting& waiting) const;
  bool waits_beside(int rank, const Announcements& poll) const;
  double timeout_of(const Waiting& waiting) const;

  const Plan& plan_;
  Transport& transport_;
  Common& common_;
  const Ranks group_, members_;
  std::map<Key, Waiting> waiting_;
  Waiting barrier_;  // The workers that have ended this round.
  // For each worker that has told of its progress in this round: its next keys, by name.
  std::map<int, std::map<std::string, Key>> progress_;
};

}  // namespace kps

#pragma once

#include <map>
#include <optional>
#include <set>

#include "negotiation/negotiator.h"

namespace kps {

// The negotiators that run in one task, one for each group. Rank 0's also lets the tasks go.
class Negotiations {
 public:
  Negotiations(const Plan& plan, Transport& transport) : plan_(plan), transport_(transport) {}

  Negotiator& of(const Ranks& group);
  // Some workers have offered this exchange, and others cannot, or not on the same terms.
  void on_dispute(const Recall& recall);
  // With `stays`, that worker has finished, and serves on until all have.
  void on_leave(int rank, bool stays);
  void on_busy() { common_.ruled = running_time(); }
  bool outlived_the_released() const;
  // Warns of stalls, and throws when one has lasted too long.
  void tick();
  // As JSON: who has left, and who waits for whom.
  std::string account() const;

 private:
  void release_the_rest();

  const Plan& plan_;
  Transport& transport_;
  Common common_;
  std::map<Ranks, Negotiator> by_group_;
  std::set<int> held_for_host_;
  std::set<uint64_t> disputed_;       // The latest, since each server may tell of one.
  std::optional<double> done_since_;  // When a worker that holds up the job's end has finished.
  double done_warned_ = 0;
};

}  // namespace kps

#pragma once

#include <deque>
#include <functional>

#include "base/counters.h"
#include "status/board.h"
#include "status/history.h"
#include "transport/plan.h"
#include "transport/transport.h"

namespace kps {

// Gives this task's account to whoever asks. Questions and answers go by way of the negotiator,
// so they need no open port, and no Python but the asker's.
class Witness {
 public:
  struct Sources {
    std::function<std::vector<std::shared_ptr<Exchange>>()> pending;
    std::function<std::string()> negotiations;  // A JSON value.
  };

  Witness(const Plan& plan, Transport& transport, Board& board, Sources sources)
      : plan_(plan), transport_(transport), board_(board), sources_(std::move(sources)) {}

  void note(const Announce& announce) { history_.note(announce); }
  void tick();
  void ask(uint8_t detail);
  void on_survey(Account question);
  void on_account(Account account);
  void give_last_account(const Failure& failure);

 private:
  struct Sample {
    double time, waited;
    uint64_t steps;
  };

  Sample sample() const;
  void report_held_gil();
  std::string json(bool with_exchanges, bool with_stacks) const;

  const Plan& plan_;
  Transport& transport_;
  Board& board_;
  const Sources sources_;
  History history_;
  std::deque<Sample> samples_;
  Sample stepped_{now(), 0, 0};  // When the latest step was first seen.
  double step_seconds_ = 0;
  std::optional<double> gil_reported_;
};

}  // namespace kps

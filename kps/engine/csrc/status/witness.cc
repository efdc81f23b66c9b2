#include "status/witness.h"

#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdio>

#include "base/json.h"
#include "base/serial.h"

namespace kps {

// Rates are taken over this long, or over this many steps if those take longer.
constexpr double kRateSeconds = 10, kMostRateSeconds = 600, kRateSteps = 5;
constexpr double kHeldGilSeconds = 60, kReportSeconds = 600;

Witness::Sample Witness::sample() const {
  Counters& counters = transport_.counters();
  return {now(), counters.waits.seconds(), counters.steps};
}

void Witness::tick() {
  const Sample latest = sample();
  if (samples_.empty() || latest.time - samples_.back().time >= 1) samples_.push_back(latest);
  if (latest.steps != stepped_.steps) {
    step_seconds_ = stepped_.steps ? latest.time - stepped_.time : 0;
    stepped_ = latest;
  }
  const double span = std::clamp(kRateSteps * step_seconds_, kRateSeconds, kMostRateSeconds);
  while (samples_.size() > 1 && latest.time - samples_[1].time >= span) samples_.pop_front();
  report_held_gil();
}

// Reports are written in Python, so there would be none if every worker held its GIL.
void Witness::report_held_gil() {
  const double seconds = board_.seconds_without_python();
  if (!plan_.warnings || seconds < std::min(kHeldGilSeconds, plan_.stall_timeout / 3)) return;
  if (gil_reported_ && now() - *gil_reported_ < kReportSeconds) return;
  if (!board_.is_python_busy()) return;
  if (const std::string stacks = board_.stacks(); !stacks.empty()) {
    gil_reported_ = now();
    std::fprintf(stderr, "kps: %s has held the GIL for %.0f s, here:\n%s",
                 plan_.who(plan_.self).c_str(), seconds, stacks.c_str());
  }
}

void Witness::ask(uint8_t detail) {
  transport_.tell(kNegotiator, Type::kSurvey, encode(Account{plan_.self, kNegotiator, detail, ""}));
}

void Witness::on_survey(Account account) {
  for (int task = 1; plan_.self == kNegotiator && task < plan_.task_count(); ++task) {
    if (!transport_.has_left(task)) transport_.tell(task, Type::kSurvey, encode(account));
  }
  account.task = plan_.self;
  account.json = json(account.detail == Account::kFull, account.detail == Account::kFull);
  transport_.tell(kNegotiator, Type::kAccount, encode(account));
}

void Witness::on_account(Account account) {
  if (account.asker == plan_.self) return board_.post(std::move(account));
  if (!transport_.has_left(account.asker)) {
    transport_.tell(account.asker, Type::kAccount, encode(account));
  }
}

void Witness::give_last_account(const Failure& failure) {
  const Account account{kNegotiator, plan_.self, Account::kLast,
                        json(true, failure.kind == KPS_DEADLINE)};
  board_.post(account);
  if (plan_.self != kNegotiator) transport_.tell(kNegotiator, Type::kAccount, encode(account));
}

std::string Witness::json(bool with_exchanges, bool with_stacks) const {
  char host[HOST_NAME_MAX + 1] = "";
  gethostname(host, HOST_NAME_MAX);
  const Sample to = sample(), from = samples_.empty() ? to : samples_.front();
  const double seconds = std::max(to.time - from.time, 1e-3);
  return text(R"({"task":)", plan_.self, R"(,"host":)", in_quotes(host), R"(,"pid":)", getpid(),
              R"(,"script":)", board_.script(), R"(,"step":)",
              to.steps + transport_.counters().earlier_steps, R"(,"since_step":)",
              to.steps == stepped_.steps ? to.time - stepped_.time : 0, R"(,"steps_per_second":)",
              (to.steps - from.steps) / seconds, R"(,"waiting":)",
              std::min((to.waited - from.waited) / seconds, 1.0), R"(,"busy":)",
              board_.is_python_busy() ? "true" : "false", R"(,"negotiations":)",
              sources_.negotiations(), R"(,"exchanges":)",
              with_exchanges ? history_.around(sources_.pending()) : "[]", R"(,"stacks":)",
              in_quotes(with_stacks ? board_.stacks() : ""), "}");
}

}  // namespace kps

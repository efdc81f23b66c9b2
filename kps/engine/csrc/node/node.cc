#include "node/node.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <cmath>

#include "base/clock.h"
#include "base/interrupts.h"
#include "base/serial.h"

namespace kps {

// Waking a sleeping core is most of a small exchange's time. So among those the thread stays
// awake this long after an event, as does a caller that helps. Both give way to any other thread.
constexpr double kAwakeSeconds = 200e-6;
constexpr uint64_t kSmallBytes = 32 << 10, kBriefBytes = 4 << 20;
constexpr double kStandBySeconds = 1e-3, kMostHelpSeconds = 0.05;
// How long Python gets to handle a Ctrl-C by itself.
constexpr double kInterruptSeconds = 0.4;

Node::Node(const kps_plan& plan, Listeners listeners, KeptLinks kept,
           std::shared_ptr<Counters> counters, std::shared_ptr<Store> store)
    : plan_(plan), counters_(std::move(counters)), store_(std::move(store)) {
  roles_.emplace(plan_, std::move(listeners), std::move(kept), poller_, *counters_, board_, *store_,
                 chores_);
  thread_ = std::thread([this] { run(); });
}

void Node::run() {
  leave_signals_to_python();
  pthread_setname_np(pthread_self(), "kps-engine");

  double awake_until = 0;
  for (bool ended = false, has_work = true; !ended;) {
    if (!has_work || helpers_ > 0) stand_by();
    if (turning_.exchange(true)) {
      sched_yield();
      continue;
    }
    const bool awake = now() < awake_until && last_was_small_;
    if (awake && !busy_) sched_yield();
    if (turn(awake ? 0 : INFINITY)) awake_until = now() + kAwakeSeconds;
    ended = ended_;
    has_work = needs_turning();
    if (!ended) turning_ = false;
  }
  kept_ = roles_->flows().take_kept();
  roles_.reset();
  set_state(KPS_CLOSED);
}

void Node::stand_by() {
  std::unique_lock lock(mutex_);
  for (double left; (left = helped_until_ - now()) > 0;) {
    needed_.wait_for(lock, std::chrono::duration<double>(left));
  }
}

// With the mutex.
void Node::wake() {
  helped_until_ = 0;
  needed_.notify_one();
  poller_.wake();
}

bool Node::turn(double most_seconds) {
  Transport& transport = roles_->transport();
  bool happened = false;
  try {
    if (!std::exchange(dialled_, true)) roles_->flows().dial();
    happened = transport.poll(busy_ ? 0 : std::min(most_seconds, next_tick_ - now())) || busy_;
    if (now() >= next_tick_) {
      next_tick_ = now() + std::min({0.25, plan_.peer_timeout / 10, plan_.stall_timeout / 10});
      if (!failed_) roles_->tick();
      if (!failed_) check_interrupt();
    }
    if (failed_) {
      busy_ = transport.flush();
    } else {
      if (!running_) roles_->flows().read_reports();
      if (roles_->flows().connected() && !std::exchange(running_, true)) {
        roles_->start();
        set_state(KPS_RUNNING);
      }
      take_mail();
      busy_ = roles_->advance();
    }
  } catch (...) {
    std::exchange(failed_, true) ? void(ended_ = true) : fail(current_failure());
    busy_ = false;
  }
  ended_ |= transport.closed();
  return happened;
}

bool Node::needs_turning() {
  return busy_ || failed_ || ended_ || roles_->is_waiting() || roles_->transport().has_output();
}

void Node::help(const Exchange& exchange) {
  if (!exchange.is_brief) return;
  ++helpers_;
  const double began = now();
  bool has_turn = false;
  for (double time = began, last = began; !exchange.is_over(); time = now()) {
    if (time - last > kAwakeSeconds || time - began > kMostHelpSeconds) break;
    helped_until_ = time + kStandBySeconds;
    has_turn = has_turn || !turning_.exchange(true);
    if (!has_turn && time == began) poller_.wake();
    if (has_turn && turn(0)) {
      last = now();
    } else if (!exchange.is_over()) {
      sched_yield();
    }
  }
  --helpers_;
  // Whoever has the turn last sees to what is left.
  has_turn = has_turn || !turning_.exchange(true);
  const bool leaves_work = has_turn && needs_turning();
  if (has_turn) turning_ = false;
  if (leaves_work || !exchange.is_over()) stop_helping();
}

void Node::stop_helping() {
  std::lock_guard lock(mutex_);
  if (helped_until_ > 0) wake();
}

// With the mutex. Keys follow the order of submission, so only one that has its key may overtake.
std::shared_ptr<Exchange> Node::take_submitted() {
  auto next = submitted_.begin();
  if (next != submitted_.end() && (*next)->is_held) {
    const auto has_key = [](const auto& each) { return !each->announce.parties.empty(); };
    next = std::find_if(next, submitted_.end(), has_key);
  }
  if (next == submitted_.end()) return nullptr;
  const std::shared_ptr<Exchange> exchange = std::move(*next);
  submitted_.erase(next);
  return exchange;
}

void Node::take_mail() {
  std::unique_lock lock(mutex_);
  if (abort_) throw *abort_;
  if (state_ != KPS_RUNNING) return;
  while ((beginning_ = take_submitted())) {
    lock.unlock();
    roles_->begin(beginning_);
    lock.lock();
  }
  for (const Chore& chore : std::exchange(answers_, {})) roles_->courier().answer(chore);
  if (leaving_ && submitted_.empty())
    roles_->leave(stays_ || (store_->is_in_use && plan_.tasks[plan_.self].holds_tables));
  if (survey_) roles_->witness().ask(*std::exchange(survey_, std::nullopt));
  if (std::exchange(giving_notice_, false)) roles_->transport().tell(kNegotiator, Type::kNotice);
  if (const std::optional<int> task = roles_->gave_notice()) {
    has_notice_ = true;
    if (!heeds_notices_) {
      throw Failure(KPS_PEER_LOST, text(plan_.who(*task), " was told to end (SIGTERM)."), *task);
    }
  }
}

void Node::check_interrupt() {
  if (!interrupt_is_pending()) return interrupted_since_.reset();
  if (!interrupted_since_) interrupted_since_ = now();
  if (now() - *interrupted_since_ > kInterruptSeconds && roles_->is_waiting()) {
    throw Failure(KPS_PEER_LOST, text(plan_.who(plan_.self), " was interrupted (Ctrl-C)."),
                  plan_.self);
  }
}

void Node::fail(Failure failure) {
  std::set<int> doubted = roles_->flows().stop();
  if (running_) roles_->witness().give_last_account(failure);
  roles_->transport().abort(encode(Reason{failure.kind, failure.culprit, failure.message}));
  roles_->transport().flush();
  std::vector<std::shared_ptr<Exchange>> exchanges = roles_->give_up();
  if (const auto begun = std::exchange(beginning_, nullptr); begun && !begun->is_over()) {
    if (!std::count(exchanges.begin(), exchanges.end(), begun)) exchanges.push_back(begun);
  }
  const std::string doing = exchanges.empty() ? "" : describe(exchanges[0]->announce);
  if (failure.kind == KPS_PEER_LOST && !doing.empty() &&
      failure.message.find(doing) == std::string::npos) {
    failure.message += text("\n  ", plan_.tasks[plan_.self].name, " was waiting in ", doing, ".");
  }
  {
    std::lock_guard lock(mutex_);
    failure_ = failure;
    doubted_ = std::move(doubted);
    exchanges.insert(exchanges.end(), submitted_.begin(), submitted_.end());
    submitted_.clear();
  }
  for (const auto& exchange : exchanges) exchange->finish(KPS_FAILED, failure);
}

void Node::submit(std::shared_ptr<Exchange> exchange, bool may_help) {
  const bool is_brief = exchange->is_brief =
      may_help && (exchange->announce.bytes <= kBriefBytes || plan_.serves_on_one_host() ||
                   plan_.stays_on_host(exchange->announce.key.group));
  last_was_small_ = exchange->announce.bytes <= kSmallBytes;
  std::unique_lock lock(mutex_);
  if (failure_.kind != KPS_NO_ERROR) throw failure_;
  if (leaving_ || !plan_.is_worker(plan_.self)) {
    throw Failure(KPS_CONFIG, "This task is not, or no longer, a worker of the job.");
  }
  submitted_.push_back(std::move(exchange));
  if (!is_brief || now() > helped_until_ || turning_.exchange(true)) return wake();
  lock.unlock();
  turn(0);
  turning_ = false;
}

void Node::release(Exchange& held) {
  std::lock_guard lock(mutex_);
  held.is_held = false;
  wake();
}

void Node::leave() {
  std::lock_guard lock(mutex_);
  leaving_ = plan_.is_worker(plan_.self);
  wake();
}

void Node::abort(int kind, std::string message) {
  std::lock_guard lock(mutex_);
  if (!abort_) abort_.emplace(kind, std::move(message), plan_.self);
  wake();
}

void Node::give_notice() {
  std::lock_guard lock(mutex_);
  giving_notice_ = true;
  wake();
}

void Node::answer(Chore chore) {
  std::lock_guard lock(mutex_);
  answers_.push_back(std::move(chore));
  wake();
}

void Node::survey(uint8_t detail) {
  board_.expect(detail);
  std::lock_guard lock(mutex_);
  survey_ = detail;
  wake();
}

bool Node::heed_notices(bool heed) {
  std::lock_guard lock(mutex_);
  heeds_notices_ = heed;
  return has_notice_;
}

void Node::stop() {
  if (!thread_.joinable()) return;
  abort(KPS_PEER_LOST, text(plan_.who(plan_.self), " was shut down before the job ended."));
  thread_.join();
}

KeptLinks Node::bequeath() {
  stop();
  return std::move(kept_);
}

void Node::set_state(int state) {
  std::lock_guard lock(mutex_);
  state_ = state;
  changed_.notify_all();
}

int Node::await_state(int state, double seconds) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, std::chrono::duration<double>(seconds), [&] { return state_ >= state; });
  return state_;
}

bool Node::doubts(int task) const {
  std::lock_guard lock(mutex_);
  return doubted_.count(task);
}

Failure Node::failure() const {
  std::lock_guard lock(mutex_);
  return failure_;
}

}  // namespace kps

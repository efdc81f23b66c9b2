#include "node/flows.h"

#include <algorithm>
#include <utility>

namespace kps {

Flows::Flows(const Plan& plan, Listeners listeners, KeptLinks& kept, Poller& poller,
             Transport& transport, std::function<void(const Match&)> on_done)
    : plan_(plan),
      poller_(poller),
      transport_(transport),
      on_done_(std::move(on_done)),
      door_(plan, std::move(listeners), poller,
            [this](int thread, Fd fd, bool is_tcp) {
              if (thread == 0) return transport_.admit(std::move(fd), is_tcp);
              others_[thread - 1]->admit(std::move(fd), is_tcp);
            }),
      first_(plan, transport, [this](uint64_t id) { on_part_done(id); }) {
  for (int number = 1; number < plan.threads; ++number) {
    others_.push_back(std::make_unique<DataThread>(plan, number, take_links_of(number, kept),
                                                   transport.counters(), reports()));
  }
}

DataThread::Reports Flows::reports() {
  const auto post = [this](Mailbox::Letter letter) {
    reports_.post(std::move(letter));
    poller_.wake();
  };
  return {[this, post](uint64_t id) { post([this, id] { on_part_done(id); }); },
          [this, post](Type type, Bytes payload) {
            post([this, type, payload] { transport_.tell(kNegotiator, type, payload); });
          },
          [post](Failure failure) { post([failure] { throw failure; }); },
          [this] { poller_.wake(); }};
}

void Flows::dial() {
  door_.open();
  for (const auto& other : others_) other->start();
  transport_.dial();
}

void Flows::read_reports() {
  if (!others_.empty()) {
    for (const Mailbox::Letter& letter : reports_.take()) letter();
  }
  if (connected_ || !transport_.connected()) return;
  connected_ = std::all_of(others_.begin(), others_.end(), std::mem_fn(&DataThread::connected));
  if (connected_) door_.close();
}

Tensors Flows::hold(const Flow::Shared& match, std::shared_ptr<Exchange> exchange) {
  Tensors tensors{exchange->input, exchange->output, exchange->since};
  running_[match->id] = {std::move(exchange), match, match->threads};
  return tensors;
}

// The other threads come first, since the first flow may take a while.
void Flows::offer(const Flow::Shared& match, Offer offer, std::shared_ptr<Exchange> exchange) {
  Tensors own = hold(match, std::move(exchange));
  for (int thread = 1; thread < plan_.threads; ++thread) {
    if (!match->runs_on(plan_, thread)) continue;
    others_[thread - 1]->post([match, offer, own](Flow& flow) { flow.offer(match, offer, own); });
  }
  if (match->runs_on(plan_, 0)) first_.offer(match, std::move(offer), std::move(own));
}

void Flows::run(const Flow::Shared& match, std::shared_ptr<Exchange> exchange) {
  std::optional<Tensors> own;
  if (exchange) own = hold(match, std::move(exchange));
  for (int thread = 1; thread < plan_.threads; ++thread) {
    if (!match->runs_on(plan_, thread)) continue;
    others_[thread - 1]->post([match, own](Flow& flow) { flow.run(match, own); });
  }
  if (match->runs_on(plan_, 0)) first_.run(match, std::move(own));
}

void Flows::withdraw(uint64_t id) {
  const Flow::Shared match = running_.at(id).match;
  for (int thread = 1; thread < plan_.threads; ++thread) {
    if (!match->runs_on(plan_, thread)) continue;
    others_[thread - 1]->call([match](Flow& flow) { flow.withdraw(*match); });
  }
  if (match->runs_on(plan_, 0)) first_.withdraw(*match);
  running_.erase(id);
}

void Flows::on_part_done(uint64_t id) {
  const auto found = running_.find(id);
  if (found == running_.end() || --found->second.threads_left > 0) return;
  on_done_(*found->second.match);
  running_.extract(found).mapped().exchange->finish(KPS_DONE);
}

std::vector<std::shared_ptr<Exchange>> Flows::pending() const {
  std::vector<std::shared_ptr<Exchange>> all;
  for (const auto& entry : running_) all.push_back(entry.second.exchange);
  std::sort(all.begin(), all.end(), [](auto& a, auto& b) { return a->since < b->since; });
  return all;
}

bool Flows::wind_up() {
  if (!std::exchange(winding_up_, true)) {
    for (const auto& other : others_) other->release();
  }
  if (!std::all_of(others_.begin(), others_.end(), std::mem_fn(&DataThread::has_ended))) {
    return false;
  }
  read_reports();
  return first_.idle();
}

std::set<int> Flows::stop() {
  door_.close();
  std::set<int> doubted = transport_.doubted();
  for (const auto& other : others_) {
    other->stop();
    doubted.merge(other->transport().doubted());
  }
  transport_.retire(doubted);
  for (const auto& other : others_) other->transport().retire(doubted);
  return doubted;
}

KeptLinks Flows::take_kept() {
  KeptLinks kept = transport_.take_kept();
  for (const auto& other : others_) {
    other->stop();
    for (KeptLink& link : other->transport().take_kept()) kept.push_back(std::move(link));
  }
  return kept;
}

}  // namespace kps

#include "node/data_thread.h"

#include <pthread.h>

#include <algorithm>
#include <future>
#include <utility>

#include "base/interrupts.h"

namespace kps {
namespace {

Plan for_thread(Plan plan, int number) {
  plan.thread = number;
  return plan;
}

}  // namespace

DataThread::DataThread(const Plan& plan, int number, KeptLinks kept, Counters& counters,
                       Reports reports)
    : plan_(for_thread(plan, number)),
      reports_(std::move(reports)),
      transport_(Transport::make(plan_, std::move(kept), poller_, *this, counters)),
      flow_(plan_, *transport_, reports_.done) {}

void DataThread::start() {
  thread_ = std::thread([this] { run(); });
}

void DataThread::run() {
  leave_signals_to_python();
  pthread_setname_np(pthread_self(), "kps-data");
  try {
    transport_->dial();
    while (!stopping_ && !transport_->closed()) turn();
  } catch (...) {
    reports_.failed(current_failure());
  }
  ended_ = true;
  reports_.changed();
}

void DataThread::turn() {
  transport_->poll(busy_ ? 0 : next_tick_ - now());
  for (const Mailbox::Letter& letter : mailbox_.take()) letter();
  if (now() >= next_tick_) {  // Seldom, since the engine's thread notices a lost peer anyway.
    next_tick_ = now() + std::min({1.0, plan_.peer_timeout / 10, plan_.stall_timeout / 10});
    transport_->tick();
    flow_.tick();
    if (plan_.tracing) flow_.timeline().send();
  }
  if (transport_->connected() && !connected_.exchange(true)) reports_.changed();
  do {
    if (connected_) flow_.grant();
    if (released_ && flow_.idle() && !std::exchange(said_goodbye_, true)) {
      flow_.timeline().send();
      transport_->say_goodbye();
    }
  } while (transport_->flush());
  busy_ = connected_ && flow_.can_grant();
}

void DataThread::on_frame(int peer, const Header& header, Bytes payload) {
  if (is_of_flow(header.type)) return flow_.on_frame(peer, header, std::move(payload));
  reports_.tell(header.type, std::move(payload));
}

void DataThread::deliver(Mailbox::Letter letter) {
  mailbox_.post(std::move(letter));
  poller_.wake();
}

void DataThread::post(std::function<void(Flow&)> work) {
  deliver([this, work = std::move(work)] { work(flow_); });
}

void DataThread::call(std::function<void(Flow&)> work) {
  const auto done = std::make_shared<std::promise<void>>();
  const std::future<void> future = done->get_future();
  post([done, work = std::move(work)](Flow& flow) {
    work(flow);
    done->set_value();
  });
  while (!ended_ && future.wait_for(std::chrono::milliseconds(10)) != std::future_status::ready) {
  }
}

void DataThread::admit(Fd fd, bool is_tcp) {
  const auto held = std::make_shared<Fd>(std::move(fd));
  deliver([this, held, is_tcp] { transport_->admit(std::move(*held), is_tcp); });
}

void DataThread::release() {
  deliver([this] { released_ = true; });
}

void DataThread::stop() {
  stopping_ = true;
  poller_.wake();
  if (thread_.joinable()) thread_.join();
}

}  // namespace kps

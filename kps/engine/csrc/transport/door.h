#pragma once

#include <functional>
#include <list>

#include "transport/plan.h"
#include "transport/poller.h"
#include "transport/socket.h"

namespace kps {

// Accepts the connections of all data threads, so that a task needs one port. The first byte of a
// connection is the number of its thread.
class Door final : Poller::Watcher {
 public:
  using Admit = std::function<void(int thread, Fd fd, bool is_tcp)>;

  Door(const Plan& plan, Listeners listeners, Poller& poller, Admit admit)
      : plan_(plan), listeners_(std::move(listeners)), poller_(poller), admit_(std::move(admit)) {}

  void open();
  void close();

 private:
  struct Caller {
    Fd fd;
    bool is_tcp;
  };

  void on_ready(bool readable, bool writable) override;
  // Returns false if that byte is still to come.
  bool pass_on(Caller& caller);

  const Plan& plan_;
  Listeners listeners_;
  Poller& poller_;
  const Admit admit_;
  std::list<Caller> silent_;
};

}  // namespace kps

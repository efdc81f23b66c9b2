#include "transport/door.h"

#include <sys/socket.h>

#include <cerrno>

namespace kps {

void Door::open() {
  poller_.watch(listeners_.tcp, this);
  poller_.watch(listeners_.local, this);
}

void Door::close() {
  for (Fd* listener : {&listeners_.tcp, &listeners_.local}) {
    if (*listener) poller_.forget(*listener);
    *listener = {};
  }
  for (const Caller& caller : silent_) poller_.forget(caller.fd);
  silent_.clear();
}

void Door::on_ready(bool, bool) {
  for (const Fd* listener : {&listeners_.tcp, &listeners_.local}) {
    for (size_t i = 0; *listener && i < kMostStrangers; ++i) {
      Fd fd = accept_from(*listener);
      if (!fd) break;
      poller_.watch(silent_.emplace_back(Caller{std::move(fd), listener == &listeners_.tcp}).fd,
                    this);
    }
  }
  silent_.remove_if([&](Caller& caller) { return pass_on(caller); });
  // Silent strangers must not use up the descriptors. The oldest go first.
  const size_t room = plan_.task_count() * (1 + plan_.lanes * plan_.threads) + kMostStrangers;
  for (; silent_.size() > room; silent_.pop_front()) poller_.forget(silent_.front().fd);
}

bool Door::pass_on(Caller& caller) {
  uint8_t thread;
  const ssize_t got = recv(caller.fd.get(), &thread, 1, 0);
  if (got < 0 && (errno == EAGAIN || errno == EINTR)) return false;
  poller_.forget(caller.fd);
  if (got == 1 && thread < plan_.threads) admit_(thread, std::move(caller.fd), caller.is_tcp);
  return true;
}

}  // namespace kps

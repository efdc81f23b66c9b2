// Non-blocking stream sockets: TCP between hosts, abstract Unix sockets within one.
#pragma once

#include <string>

#include "base/fd.h"

namespace kps {

// How many connections may be open beyond those that a task expects.
constexpr size_t kMostStrangers = 64;

// Where a task accepts connections.
struct Listeners {
  Listeners(const std::string& ip, int port);

  Fd tcp, local;
  int port;
  std::string local_name;
};

// Both return at once. A refusal shows as the error of the socket's first use.
Fd dial_tcp(const std::string& ip, int port);
Fd dial_local(const std::string& name);

std::string own_ip(const Fd& connected);

// In seconds, as the kernel has measured it. Zero for a Unix socket.
double least_round_trip(const Fd& fd);

// Every 10 s bbr holds a connection to 4 packets for 0.2 s, and an exchange waits for its slowest
// connection. To a near peer, where bbr gains nothing over the engine's window, this changes it to
// cubic, or to reno where only root may choose that. A route's `congctl lock bbr` prevails.
void leave_bbr_if_near(const Fd& fd);

// Returns no descriptor when nobody is waiting.
Fd accept_from(const Fd& listener);

}  // namespace kps

#include "transport/socket.h"

#include <linux/tcp.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstddef>
#include <cstring>
#include <random>

#include "base/failure.h"

namespace kps {
namespace {

constexpr double kNearSeconds = 1e-3;

struct Address {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
};

Address tcp_address(const std::string& ip, int port) {
  addrinfo hints{}, *found = nullptr;
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  if (getaddrinfo(ip.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) {
    throw Failure(KPS_CONFIG, text("'", ip, "' is not an IP address."));
  }
  Address address;
  address.size = found->ai_addrlen;
  std::memcpy(&address.storage, found->ai_addr, found->ai_addrlen);
  freeaddrinfo(found);
  return address;
}

Address local_address(const std::string& name) {
  Address address;
  auto* local = reinterpret_cast<sockaddr_un*>(&address.storage);
  local->sun_family = AF_UNIX;
  const size_t size = name.copy(local->sun_path + 1, sizeof local->sun_path - 1);
  address.size = offsetof(sockaddr_un, sun_path) + 1 + size;
  return address;
}

void set_option(const Fd& fd, int level, int name, int value) {
  setsockopt(fd.get(), level, name, &value, sizeof value);
}

Failure out_of_sockets() {
  return {KPS_CONFIG, text("Cannot open a socket: ", describe_errno(errno),
                           ". Raise `ulimit -n`, or lower KPS_THREADS.")};
}

Fd open_socket(const Address& address) {
  Fd fd(socket(address.storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!fd) throw out_of_sockets();
  // Accepted sockets inherit this from their listener.
  if (address.storage.ss_family != AF_UNIX) set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
  return fd;
}

Fd listen_on(Address address, const std::string& description) {
  Fd fd = open_socket(address);
  set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
  if (address.storage.ss_family == AF_INET6) set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (bind(fd.get(), address.get(), address.size) != 0 || listen(fd.get(), SOMAXCONN) != 0) {
    throw Failure(KPS_CONFIG, text("cannot listen on ", description, ": ", describe_errno(errno)));
  }
  return fd;
}

Fd dial(Address address) {
  Fd fd = open_socket(address);
  // Lets a restarted task listen on a port that one of these sockets used a moment ago.
  set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
  if (connect(fd.get(), address.get(), address.size) != 0 && errno != EINPROGRESS) {
    throw std::system_error(errno, std::generic_category());
  }
  return fd;
}

}  // namespace

Listeners::Listeners(const std::string& ip, int wanted_port) {
  tcp = listen_on(tcp_address(ip, wanted_port), text("data port ", wanted_port, " of ", ip));
  Address bound;
  getsockname(tcp.get(), bound.get(), &bound.size);
  port = ntohs(reinterpret_cast<sockaddr_in*>(&bound.storage)->sin_port);  // Same place in IPv6.

  std::random_device random;
  local_name = text("kps-", std::hex, random(), random(), random());
  local = listen_on(local_address(local_name), "a Unix socket");
}

Fd dial_tcp(const std::string& ip, int port) { return dial(tcp_address(ip, port)); }

Fd dial_local(const std::string& name) { return dial(local_address(name)); }

std::string own_ip(const Fd& connected) {
  Address own;
  char ip[NI_MAXHOST] = "";
  getsockname(connected.get(), own.get(), &own.size);
  getnameinfo(own.get(), own.size, ip, sizeof ip, nullptr, 0, NI_NUMERICHOST);
  constexpr std::string_view kMapped = "::ffff:";  // An IPv4 caller of an IPv6 listener.
  return ip + (std::string_view(ip).rfind(kMapped, 0) == 0 ? kMapped.size() : 0);
}

double least_round_trip(const Fd& fd) {
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(fd.get(), IPPROTO_TCP, TCP_INFO, &info, &size);
  return info.tcpi_min_rtt < 1'000'000 ? info.tcpi_min_rtt * 1e-6 : 0;
}

void leave_bbr_if_near(const Fd& fd) {
  char name[16] = {};
  socklen_t size = sizeof name;
  getsockopt(fd.get(), IPPROTO_TCP, TCP_CONGESTION, name, &size);
  if (std::strncmp(name, "bbr", 3) != 0 || least_round_trip(fd) > kNearSeconds) return;
  for (const char* other : {"cubic", "reno"}) {
    if (setsockopt(fd.get(), IPPROTO_TCP, TCP_CONGESTION, other, std::strlen(other)) == 0) return;
  }
}

Fd accept_from(const Fd& listener) {
  Fd fd(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!fd && (errno == EMFILE || errno == ENFILE)) throw out_of_sockets();
  return fd;
}

}  // namespace kps

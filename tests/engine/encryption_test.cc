// Encrypted connections, with somebody in the middle.
#include <arpa/inet.h>
#include <poll.h>
#include <sys/socket.h>

#include <atomic>
#include <deque>
#include <functional>
#include <thread>
#include <utility>

#include "job.h"
#include "transport/socket.h"

namespace {

// Passes connections on to a port. Once one has carried 100 KB there, `meddle` may change the next
// large record, which it gets with its header.
class Middleman {
 public:
  Middleman(int port, std::function<void(std::string&)> meddle)
      : target_(port), meddle_(std::move(meddle)), thread_([this] { run(); }) {}
  ~Middleman() { stop(); }

  int port() const { return listeners_.port; }
  void stop() {
    stopping_ = true;
    if (thread_.joinable()) thread_.join();
  }

  std::string seen;
  bool has_meddled = false;

 private:
  struct Way {
    int from, to;
    bool is_watched;
    std::string held = {}, ready = {};
    size_t passed = 0;
  };

  void run() {
    std::deque<kps::Fd> fds;
    std::deque<Way> ways;
    while (!stopping_) {
      if (kps::Fd near = kps::accept_from(listeners_.tcp)) {
        const int a = fds.emplace_back(std::move(near)).get();
        const int b = fds.emplace_back(kps::dial_tcp("127.0.0.1", target_)).get();
        ways.push_back({a, b, bool(meddle_)});
        ways.push_back({b, a, false});
      }
      for (Way& way : ways) pass(way);
      poll(nullptr, 0, 1);
    }
  }

  void pass(Way& way) {
    char buffer[1 << 16];
    const ssize_t got = recv(way.from, buffer, sizeof buffer, 0);
    if (got > 0)
      seen.append(buffer, got), (way.is_watched ? way.held : way.ready).append(buffer, got);
    if (way.passed == 0 && !way.held.empty()) {  // The number of the data thread comes first.
      way.ready += way.held[way.passed++];
      way.held.erase(0, 1);
    }
    while (way.held.size() >= 5) {
      const size_t size = 5 + (uint8_t(way.held[3]) << 8 | uint8_t(way.held[4]));
      if (way.held.size() < size) break;
      std::string record = way.held.substr(0, size);
      way.held.erase(0, size);
      way.passed += size;
      if (way.passed > 100'000 && size > 16'000 && !std::exchange(has_meddled, true))
        meddle_(record);
      way.ready += record;
    }
    const ssize_t sent = send(way.to, way.ready.data(), way.ready.size(), MSG_NOSIGNAL);
    if (sent > 0) way.ready.erase(0, sent);
    if (got == 0 && way.ready.empty()) shutdown(way.to, SHUT_WR);
  }

  kps::Listeners listeners_{"127.0.0.1", 0};
  const int target_;
  const std::function<void(std::string&)> meddle_;
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

}  // namespace

TEST_CASE("encrypted data cannot be read on the way, and other data can") {
  for (const bool encrypts : {false, true}) {
    Job job({{0, 1}, {1, 1}, 2, 1, encrypts}, false);
    Middleman middleman(kps_data_port(job.engines[0]), {});
    job.first_port = middleman.port();
    job.join();
    const Floats values(50'000, 1.5);
    Call first(job.engines[0], KPS_MAX, values), second(job.engines[1], KPS_MAX, values);
    CHECK((first.wait() == KPS_DONE && second.wait() == KPS_DONE && first.values == values));
    job.finish();
    middleman.stop();
    CHECK(middleman.seen.size() > 400'000);
    const std::string telltale(reinterpret_cast<const char*>(values.data()), 16);
    CHECK((middleman.seen.find(telltale) == std::string::npos) == encrypts);
    // The listener's hello says TLS 1.3 (extension 43), and has an ephemeral key (51).
    const std::string key_share("\0\x2b\0\2\3\4\0\x33", 8);
    CHECK((middleman.seen.find(key_share) != std::string::npos) == encrypts);
  }
}

TEST_CASE("a record that is altered, replayed, cut or dropped fails the job") {
  const std::function<void(std::string&)> ways[] = {
      [](std::string& record) { record[1000] ^= 1; }, [](std::string& record) { record += record; },
      [](std::string& record) { record.resize(1000); },
      [](std::string& record) { record.clear(); }};
  for (const auto& meddle : ways) {
    Job job({{0, 1}, {1, 1}, 2, 1, true}, false);
    Middleman middleman(kps_data_port(job.engines[0]), meddle);
    job.first_port = middleman.port();
    job.join();
    Call first(job.engines[0], KPS_SUM, ramp(4'000'000, 1));
    Call second(job.engines[1], KPS_SUM, ramp(4'000'000, 1));
    for (Call* call : {&first, &second}) {
      CHECK(call->wait() == KPS_FAILED);
      CHECK(doctest::String(call->error().message) ==
            doctest::Contains("Data from task 1 at here to task 0 at here failed authentication"));
    }
    middleman.stop();
    CHECK(middleman.has_meddled);
  }
}

TEST_CASE("a task with another key gets through no handshake") {
  Job job({{0, 1}, {1, 1}, 2, 1, true}, false);
  job.join({1, 2});
  kps_error error;
  REQUIRE(kps_await_state(job.engines[1], KPS_CLOSED, kPatience) == KPS_CLOSED);
  CHECK(kps_failure(job.engines[1], &error) == KPS_PEER_LOST);
  CHECK(kps_await_state(job.engines[0], KPS_RUNNING, 0) == KPS_JOINING);
}

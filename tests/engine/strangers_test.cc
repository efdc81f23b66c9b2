#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <deque>
#include <numeric>
#include <random>

#include "exchange/messages.h"
#include "exchange/timeline.h"
#include "job.h"
#include "transport/connection.h"
#include "transport/handshake.h"

using namespace kps;

namespace {

std::string frame(Type type, const Bytes& payload, uint64_t declared = 0) {
  Header header = Header().as(type);
  header.generation = 1;
  header.payload = declared ? declared : payload.size();
  return std::string(reinterpret_cast<const char*>(&header), sizeof header).append(payload.view());
}

std::string mutated(std::string bytes, std::mt19937& random) {
  for (int edits = random() % 4; edits > 0 && !bytes.empty(); --edits) {
    const size_t at = random() % bytes.size();
    switch (random() % 4) {
      case 0: bytes[at] = random(); break;
      case 1: bytes.replace(at, 4, 4, '\xff'); break;
      case 2: bytes.erase(at, random() % 16); break;
      default: bytes.insert(at, bytes.substr(random() % bytes.size(), 60));
    }
  }
  return bytes;
}

// Decodes whatever arrives, as the engine would.
struct Decoder : Connection::Handler {
  Bytes landing(Connection& from, const Header& header) override {
    if (header.payload <= kMaxMessage) return Bytes::allocate(header.payload);
    from.close();
    return {};
  }
  void on_frame(Connection&, const Header& header, Bytes payload) override {
    try {
      if (header.type == Type::kAnnounce) decode<Announce>(payload);
      if (header.type == Type::kOffer) decode<Offer>(payload);
      if (header.type == Type::kMatch) decode<Verdict>(payload);
      if (header.type == Type::kAbort) decode<Reason>(payload);
      if (header.type == Type::kTrace) decode<Trace>(payload);
      ++accepted;
    } catch (const Failure&) {
      ++rejected;
    }
  }
  void on_closed(Connection&, const std::string&) override {}

  int accepted = 0, rejected = 0;
};

}  // namespace

TEST_CASE("SipHash gives its authors' test vectors") {
  SecretKey key;
  std::iota(key.begin(), key.end(), 0);
  CHECK(siphash(key, "") == 0x726fdb47dd0e0e31);
  CHECK(siphash(key, {reinterpret_cast<const char*>(key.data()), 15}) == 0xa129ca6149be45e5);
}

TEST_CASE("a task with another key is not let in") {
  Job job({{0, 1}, {1, 1}, 2}, /*join_now=*/false);
  job.join({1, 2});
  kps_error error;
  REQUIRE(kps_await_state(job.engines[1], KPS_CLOSED, kPatience) == KPS_CLOSED);
  CHECK(kps_failure(job.engines[1], &error) == KPS_PEER_LOST);
  CHECK(kps_await_state(job.engines[0], KPS_RUNNING, 0) == KPS_JOINING);
}

TEST_CASE("fuzzing: mutated frames, cut at random, never break the parser") {
  Announce announce;
  announce.tensors = {{"float32 (3,)", "bias"}, {"float32 (3, 3)", "kernel"}};
  announce.data = "some data";
  Verdict verdict;
  verdict.members.resize(3);
  const std::string valid = frame(Type::kAnnounce, encode(announce)) + frame(Type::kGrant, {}) +
                            frame(Type::kMatch, encode(verdict)) +
                            frame(Type::kAbort, encode(Reason{1, 2, "why"})) +
                            frame(Type::kTrace, encode(Trace{1, {{}, {}}}));
  std::mt19937 random(1);
  Poller poller;
  Counters counters;
  Decoder decoder;
  for (int round = 0; round < 30'000; ++round) {
    int ends[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    const Fd writer(ends[0]);
    Connection connection(std::make_unique<Channel>(Fd{ends[1]}), poller, decoder, counters);
    const std::string bytes = round ? mutated(valid, random) : valid;
    for (size_t at = 0, step; at < bytes.size() && connection.active(); at += step) {
      step = std::min<size_t>(1 + random() % 200, bytes.size() - at);
      send(writer.get(), bytes.data() + at, step, MSG_NOSIGNAL);
      connection.on_ready(true, false);
    }
    if (round == 0) REQUIRE(decoder.accepted == 5);
  }
  CHECK(decoder.rejected > 1000);
}

TEST_CASE("strangers at a data port do not stop the job from starting") {
  Job job(kLayouts[1], /*join_now=*/false);
  const std::string impostor =
      frame(Type::kHello, encode(Hello{1, 0, 7})) + frame(Type::kProof, encode(uint64_t{7}));
  std::vector<std::string> greetings{
      "GET / HTTP/1.1\r\nHost: here\r\nAccept: anything at all\r\n\r\n",
      frame(Type::kHello, {}, uint64_t{1} << 60), frame(Type::kAbort, encode(Reason{1, 2, "stop"})),
      impostor};
  std::mt19937 random(2);
  while (greetings.size() < 300) greetings.push_back(mutated(impostor, random));
  for (size_t i = 1; i < greetings.size(); ++i) greetings[i].insert(0, 1, '\0');  // The thread.
  greetings.resize(400);  // The rest say nothing.
  std::vector<Fd> strangers;
  for (const std::string& greeting : greetings) {
    const sockaddr_in address{
        AF_INET, htons(kps_data_port(job.engines[0])), {htonl(INADDR_LOOPBACK)}, {}};
    const int fd = strangers.emplace_back(socket(AF_INET, SOCK_STREAM, 0)).get();
    REQUIRE(connect(fd, reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);
    REQUIRE(write(fd, greeting.data(), greeting.size()) == greeting.size());
  }
  job.join();
  std::deque<Call> calls;
  for (kps_engine* engine : job.engines) calls.emplace_back(engine, KPS_SUM, std::vector<float>{1});
  for (Call& call : calls) CHECK((call.wait() == KPS_DONE && call.values[0] == 3));
  job.finish();
}

TEST_CASE("a caller that proves nothing is told no address or key for RDMA") {
  Job job({{0, 1}, {1, 1}, 2, 1, /*encrypts=*/false, /*rdma=*/true}, /*join_now=*/false);
  const Bytes hello = encode(Hello{1, 0, 7});
  const sockaddr_in address{
      AF_INET, htons(kps_data_port(job.engines[0])), {htonl(INADDR_LOOPBACK)}, {}};
  const Fd caller(socket(AF_INET, SOCK_STREAM, 0));
  REQUIRE(connect(caller.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);
  const std::string greeting = '\0' + frame(Type::kHello, hello);
  REQUIRE(write(caller.get(), greeting.data(), greeting.size()) == greeting.size());
  job.join();
  char heard[4096];
  CHECK(recv(caller.get(), heard, sizeof heard, MSG_WAITALL) == sizeof(Header) + hello.size());
  job.finish();
}

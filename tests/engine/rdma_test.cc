// What is particular to RDMA. Most other tests also run over it, as one of kLayouts.
#include <deque>
#include <numeric>
#include <random>

#include "base/clock.h"
#include "job.h"
#include "rdma/messenger.h"

namespace {

Layout apart(int workers, int servers, bool rdma) {
  Layout layout{std::vector<int>(workers + servers), {}, workers, 1, false, rdma};
  std::iota(layout.hosts.begin(), layout.hosts.end(), 0);
  layout.shares.assign(workers, servers == 0);
  layout.shares.resize(workers + servers, 1);
  return layout;
}

// Several at once, whose sums depend on the order of their terms.
std::vector<Floats> random_sums(const Layout& layout, size_t size) {
  Job job(layout);
  std::minstd_rand random;
  std::deque<Call> calls;
  for (const char* name : {"a", "b", "c"}) {
    for (int rank = 0; rank < job.workers; ++rank) {
      Floats values(size);
      for (float& value : values) value = 1e6f / (random() % 9973 + 1);
      calls.emplace_back(job.engines[rank], KPS_SUM, std::move(values), name);
    }
  }
  std::vector<Floats> sums;
  for (Call& call : calls) {
    REQUIRE(call.wait() == KPS_DONE);
    sums.push_back(std::move(call.values));
  }
  job.finish();
  return sums;
}

}  // namespace

TEST_CASE("RDMA gives the bits of TCP") {
  for (const auto& [workers, servers] : {std::pair(3, 0), {3, 2}, {12, 1}}) {
    const bool is_same = random_sums(apart(workers, servers, true), kLarge) ==
                         random_sums(apart(workers, servers, false), kLarge);
    CHECK(is_same);
  }
}

TEST_CASE("a server that is done stays until its last results have been read") {
  for (int round = 0; round < 5; ++round) {
    Job job(apart(2, 1, true));
    std::deque<Call> calls;
    for (int rank : {0, 1}) {
      calls.emplace_back(job.engines[rank], KPS_SUM, ramp(kLarge, 1));
      kps_leave(job.engines[rank]);
    }
    job.finish();
    for (Call& call : calls) CHECK(call.values == ramp(kLarge, 2));
  }
}

TEST_CASE("messages are put in order, and those with another token are dropped") {
  struct End {
    kps::Bytes memory = kps::map_for_card(kps::Messenger::kMemoryBytes);
    kps::Endpoint endpoint{"this test", "127.0.0.1", memory};
    kps::Messenger messenger{endpoint, memory};
    kps::Messenger::Stream& stream = messenger.add_stream();
  } sender, receiver;
  sender.stream.remote = sender.endpoint.meet(receiver.endpoint.access());
  const auto until = [&](auto holds) {
    for (const double due = kps::now() + kPatience; !holds();) {
      REQUIRE(kps::now() < due);
      sender.messenger.progress();
      receiver.messenger.progress();
    }
  };
  const auto send = [&](uint64_t token, uint64_t place, std::string text) {
    kps::IoList pieces;
    pieces.add(text.data(), text.size());
    sender.stream.their_token = token;
    until([&] { return sender.messenger.send(sender.stream, place, pieces) == text.size(); });
  };
  kps::RdmaChannel channel(kps::Channel(kps::Fd()), receiver.messenger, receiver.stream);
  const uint64_t token = receiver.stream.own_token;
  send(token + 1, 0, "stray ");
  send(token, 6, "second");
  until([&] { return receiver.stream.inbox.count(6) > 0; });
  CHECK(!channel.holds_input());
  send(token, 0, "first ");
  until([&] { return channel.holds_input(); });
  std::string got;
  while (channel.holds_input()) {
    char part[4];
    kps::IoList pieces;
    pieces.add(part, sizeof part);
    got.append(part, channel.read(pieces).bytes);
  }
  CHECK(got == "first second");
}

TEST_CASE("a region's pieces never overlap, and join again when they are given back") {
  constexpr uint64_t kSize = 1 << 20;
  const kps::Bytes memory = kps::map_for_card(kSize);
  kps::Region region(memory);
  std::minstd_rand random;
  std::vector<kps::Bytes> held;
  int refusals = 0;
  for (int step = 0; step < 3000; ++step) {
    const std::optional<kps::Bytes> piece = region.take(random() % 100'000 + 1);
    if (!piece || random() % 3 == 0) {
      refusals += !piece;
      if (!held.empty()) held.erase(held.begin() + random() % held.size());
      continue;
    }
    const uint8_t *begin = piece->data(), *end = begin + piece->size();
    REQUIRE((memory.data() <= begin && end <= memory.data() + kSize));
    for (const kps::Bytes& other : held) {
      REQUIRE((end <= other.data() || other.data() + other.size() <= begin));
    }
    held.push_back(*piece);
  }
  CHECK(refusals > 0);
  held.clear();
  CHECK(region.take(kSize));
}

// Data links that outlive their generation.
#include <unistd.h>

#include <algorithm>
#include <deque>
#include <filesystem>
#include <memory>
#include <numeric>
#include <set>
#include <utility>

#include "job.h"

namespace {

std::set<std::string> sockets() {
  std::set<std::string> all;
  for (const auto& file : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code closed;
    const std::string target = std::filesystem::read_symlink(file, closed);
    if (target.rfind("socket:", 0) == 0) all.insert(target);
  }
  return all;
}

std::vector<int> first(int count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

Layout apart(int workers, bool encrypts) {
  return {first(workers), std::vector<double>(workers, 1), workers, 1 + 2 * encrypts, encrypts};
}

std::deque<Call> start_sum(const Job& job, size_t size) {
  std::deque<Call> calls;
  for (kps_engine* engine : job.engines) calls.emplace_back(engine, KPS_SUM, ramp(size, 1));
  return calls;
}

void check_sum(const Job& job) {
  for (Call& call : start_sum(job, kLarge)) {
    REQUIRE(call.wait() == KPS_DONE);
    CHECK(call.values == ramp(kLarge, job.workers));
  }
}

// Once that many bytes of a large sum have left the last worker.
void fail_after(Job& job, uint64_t bytes) {
  const uint64_t due = bytes_sent(job.engines.back()) + bytes;
  std::deque<Call> calls = start_sum(job, 6 * kLarge);
  while (bytes_sent(job.engines.back()) < due) usleep(20);
  for (kps_engine* engine : job.engines) kps_abort(engine, KPS_PEER_LOST, "A task is lost.");
  for (kps_engine* engine : job.engines) {
    REQUIRE(kps_await_state(engine, KPS_CLOSED, kPatience) == KPS_CLOSED);
  }
}

}  // namespace

TEST_CASE("links that stop in the middle of a frame are kept, and carry right sums") {
  for (const bool encrypts : {false, true}) {
    const std::set<std::string> others = sockets();
    auto job = std::make_unique<Job>(apart(8, encrypts));
    std::set<std::string> original = sockets();
    for (const std::string& other : others) original.erase(other);
    for (int left = 7; left >= 4; --left) {
      fail_after(*job, left * 300'000);
      std::vector<int> survivors = first(left + 1);
      survivors.erase(survivors.begin() + left % 3);
      auto next = std::make_unique<Job>(apart(left, encrypts), /*join_now=*/false);
      next->succeed(*job, survivors);
      job = std::move(next);
      job->join();
      check_sum(*job);
      const std::set<std::string> now = sockets();
      const auto is_open = [&](const std::string& socket) { return now.count(socket) > 0; };
      CHECK(std::count_if(original.begin(), original.end(), is_open) ==
            left * (left - 1) * apart(left, encrypts).threads);
    }
    job->finish();
  }
}

TEST_CASE("a link that only one end has kept is made anew") {
  for (const int forgetful : {0, 1, 2}) {
    Job job(apart(3, false));
    fail_after(job, 0);
    kps_close(std::exchange(job.engines[forgetful], nullptr));
    Job next(apart(3, false), /*join_now=*/false);
    next.succeed(job, first(3));
    next.join();
    check_sum(next);
    next.finish();
  }
}

TEST_CASE("a smaller job adds lanes to those that it has kept") {
  Job job(apart(4, false));
  fail_after(job, 100'000);
  Job next(apart(2, false), /*join_now=*/false);
  next.succeed(job, {1, 3});
  next.join();
  check_sum(next);
  next.finish();
}

TEST_CASE("a job that fails while its chunks are being read by RDMA goes on with right sums") {
  const auto over_rdma = [](int workers) {
    Layout layout = apart(workers, false);
    layout.threads = 2;
    layout.rdma = true;
    return layout;
  };
  auto job = std::make_unique<Job>(over_rdma(5));
  for (int left = 4; left >= 2; --left) {
    fail_after(*job, left * 1'000'000);
    auto next = std::make_unique<Job>(over_rdma(left), /*join_now=*/false);
    next->succeed(*job, first(left));
    job = std::move(next);
    job->join();
    check_sum(*job);
  }
  job->finish();
}

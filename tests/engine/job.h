// A whole job in one process, over real sockets and shared memory, through the C interface.
#pragma once

#include <doctest/doctest.h>

#include <string>
#include <vector>

#include "kps.h"

constexpr double kPatience = 120;

struct Layout {
  std::vector<int> hosts;  // Of the workers, then of the ps tasks.
  std::vector<double> shares;
  int workers;
  int threads = 1;
  bool encrypts = false;
  bool rdma = false;  // Over libfabric's tcp provider, which main.cc chooses.
};

inline const std::vector<Layout> kLayouts = {
    {{0, 0, 0}, {1, 1, 1}, 3},
    {{0, 1, 2}, {1, 1, 1}, 3},
    {{0, 1, 2, 3, 4, 5}, {0, 0, 0, 1, 1, 1}, 3},
    {{0, 1, 0, 1, 4, 5, 0}, {1, 1, 1, 1, 2, 4, 0}, 5},
    {{0, 1, 1}, {2, 1, 1}, 3, /*threads=*/3, /*encrypts=*/true},
    {{0, 1, 1, 3}, {2, 1, 1, 2}, 3, /*threads=*/2, /*encrypts=*/false, /*rdma=*/true},
};

class Job {
 public:
  explicit Job(const Layout& layout, bool join_now = true)
      : workers(layout.workers), layout_(layout) {
    kps_error error;
    for (size_t i = 0; i < layout.hosts.size(); ++i) {
      engines.push_back(kps_open("127.0.0.1", 0, &error));
      REQUIRE(engines.back());
      names_.push_back("task " + std::to_string(i));
    }
    if (join_now) join();
  }
  ~Job() {
    for (kps_engine* engine : engines) engine ? kps_close(engine) : void();
  }

  // With `keys`, each task has its own, and the job is not awaited.
  void join(const std::vector<uint8_t>& keys = {}) {
    std::vector<kps_task> tasks;
    for (size_t i = 0; i < engines.size(); ++i) {
      tasks.push_back({names_[i].c_str(), names_[i].c_str(), "here", "127.0.0.1",
                       kps_local_name(engines[i]), kps_data_port(engines[i]), layout_.hosts[i],
                       layout_.shares[i], int(i) >= workers || int(engines.size()) == workers});
    }
    if (first_port) tasks[0].port = first_port;
    kps_error error;
    for (size_t i = 0; i < engines.size(); ++i) {
      kps_plan plan{};
      plan.tasks = tasks.data();
      plan.task_count = tasks.size();
      plan.worker_count = workers;
      plan.self = i;
      plan.generation = generation_;
      plan.key[0] = keys.empty() ? generation_ : keys[i];
      const uint8_t tls_key[32] = {plan.key[0]};
      if (layout_.encrypts) plan.tls_key = tls_key;
      plan.rdma = layout_.rdma;
      plan.threads = layout_.threads;
      plan.peer_timeout = plan.stall_timeout = kPatience;
      REQUIRE(kps_join(engines[i], &plan, &error) == 0);
    }
    if (!keys.empty()) return;
    for (kps_engine* engine : engines) {
      REQUIRE(kps_await_state(engine, KPS_RUNNING, kPatience) == KPS_RUNNING);
    }
  }

  // Before `join`: these tasks are the `survivors` of the last generation.
  void succeed(Job& last, const std::vector<int>& survivors) {
    generation_ = last.generation_ + 1;
    for (size_t i = 0; i < survivors.size(); ++i) {
      names_[i] = last.names_[survivors[i]];
      if (last.engines[survivors[i]]) kps_inherit(engines[i], last.engines[survivors[i]]);
    }
  }

  void finish() {
    for (int rank = 0; rank < workers; ++rank) kps_leave(engines[rank]);
    for (kps_engine* engine : engines) {
      kps_error error{};
      REQUIRE(kps_await_state(engine, KPS_CLOSED, kPatience) == KPS_CLOSED);
      CHECK_MESSAGE(kps_failure(engine, &error) == 0, std::string(error.message));
    }
  }

  const int workers;
  int first_port = 0;  // If set, where the others believe that task 0 listens.
  std::vector<kps_engine*> engines;

 private:
  const Layout layout_;
  std::vector<std::string> names_;
  int generation_ = 1;
};

using Floats = std::vector<float>;
constexpr size_t kLarge = 700'001;

inline Floats ramp(size_t count, float scale) {
  Floats values(count);
  for (size_t i = 0; i < count; ++i) values[i] = i % 1000 * scale;
  return values;
}

inline uint64_t bytes_sent(const kps_engine* engine) {
  kps_stats stats;
  kps_read_stats(engine, &stats);
  return stats.bytes_sent;
}

// One exchange of a vector of floats, in place.
struct Call {
  Call(kps_engine* engine, int op, std::vector<float> input, const std::string& name = "",
       int64_t argument = 0, int priority = 0, int codec = KPS_UNCOMPRESSED, double count = 1,
       const std::vector<int32_t>& group = {})
      : values(std::move(input)) {
    const int64_t shape = values.size();
    const kps_tensor tensor{
        values.data(), values.data(), values.size() * 4, "float32", &shape, 1, "", ""};
    const kps_request request{name.c_str(),
                              "test",
                              op,
                              KPS_FLOAT32,
                              priority,
                              1,
                              argument,
                              &tensor,
                              codec != KPS_UNCOMPRESSED,
                              codec,
                              codec == KPS_DITHERING ? 7 : 0.01,
                              group.data(),
                              int(group.size()),
                              0,
                              nullptr,
                              0};
    exchange = kps_start_weighted(engine, &request, count);
  }
  Call(const Call&) = delete;
  ~Call() {
    wait();
    kps_release(exchange);
  }

  int wait() { return kps_wait(exchange, kPatience); }
  kps_error error() const {
    kps_error found{};
    kps_exchange_error(exchange, &found);
    return found;
  }

  std::vector<float> values;
  kps_exchange* exchange;
};

#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>
#include <random>
#include <thread>
#include <utility>

#include "job.h"

TEST_CASE("workers on threads start exchanges in different orders") {
  for (const Layout& layout : kLayouts) {
    Job job(layout);
    const std::vector<size_t> sizes{0, 1, 1000, 5000, 40'000, kLarge, kLarge};
    std::vector<std::thread> threads;
    for (int rank = 0; rank < job.workers; ++rank) {
      threads.emplace_back([&, rank] {
        std::vector<size_t> order(2 * sizes.size());
        std::iota(order.begin(), order.end(), 0);
        std::shuffle(order.begin(), order.end(), std::mt19937(rank));
        std::deque<Call> calls;
        for (size_t i : order) {
          calls.emplace_back(job.engines[rank], i % 2 ? KPS_BROADCAST : KPS_SUM,
                             ramp(sizes[i / 2], rank + 1), std::to_string(i), i % 2, i % 3);
        }
        for (size_t k = 0; k < order.size(); ++k) {
          const float scale = order[k] % 2 ? 2 : job.workers * (job.workers + 1) / 2;
          CHECK(calls[k].wait() == KPS_DONE);
          CHECK(calls[k].values == ramp(sizes[order[k] / 2], scale));
        }
        kps_leave(job.engines[rank]);  // While others may still need its server.
      });
    }
    for (std::thread& thread : threads) thread.join();
    job.finish();
  }
}

TEST_CASE("compressed means are the same bits on all workers") {
  for (const Layout& layout : kLayouts) {
    Job job(layout);
    for (int codec = KPS_FP16; codec <= KPS_DITHERING; ++codec) {
      std::deque<Call> calls;
      for (int rank = 0; rank < job.workers; ++rank) {
        calls.emplace_back(job.engines[rank], KPS_MEAN, ramp(100'003, rank + 0.1), "", 0, 0, codec);
      }
      for (Call& call : calls) {
        CHECK(call.wait() == KPS_DONE);
        CHECK(call.values == calls[0].values);
      }
      // The least part of the mean that a result must hold. Those that keep 1% hold about that.
      const double least = codec == KPS_TOP_K ? 0.01 : codec == KPS_RANDOM_K ? 0.005 : 0.7;
      const Floats mean = ramp(100'003, (job.workers - 1) / 2.0 + 0.1);
      const auto along_mean = [&](const Floats& values) {
        return std::inner_product(mean.begin(), mean.end(), values.begin(), 0.0);
      };
      CAPTURE(codec);
      CHECK(along_mean(calls[0].values) > least * along_mean(mean));
      // One bit sends ahead by a factor of 1.5, on a host and again on its server.
      const double most = codec == KPS_ONE_BIT ? 1.5 * 1.5 : 1.3;
      CHECK(along_mean(calls[0].values) < most * along_mean(mean));
    }
    job.finish();
  }
}

TEST_CASE("a mean is weighed by the workers' counts, or is a sum") {
  for (const Layout& layout : kLayouts) {
    Job job(layout);
    for (const auto& [size, codec] : {std::pair<size_t, int>{7, KPS_UNCOMPRESSED},
                                      {kLarge, KPS_UNCOMPRESSED},
                                      {100'003, KPS_FP16}}) {
      for (const bool adds : {false, true}) {
        std::deque<Call> calls;
        float sum = 0, total = 0;
        for (int rank = 0; rank < job.workers; ++rank) {
          const float count = rank * rank;
          calls.emplace_back(job.engines[rank], KPS_MEAN, Floats(size, rank + 1), "", 0, 0, codec,
                             adds ? INFINITY : count);
          sum += (adds ? 1 : count) * (rank + 1);
          total += count;
        }
        for (Call& call : calls) {
          REQUIRE(call.wait() == KPS_DONE);
          CHECK(call.values == Floats(size, calls[0].values[0]));
          CHECK(call.values[0] ==
                doctest::Approx(adds ? sum : sum / total).epsilon(codec ? 2e-3 : 1e-6));
        }
      }
    }
    job.finish();
  }
}

TEST_CASE("a poll ends once the others wait elsewhere, and tells them from the absent") {
  Job job(kLayouts[0]);
  Call asks(job.engines[1], KPS_GATHER, {5}, "", KPS_POLL),
      absent(job.engines[0], KPS_BARRIER, {0});
  CHECK(kps_wait(asks.exchange, 0.1) == KPS_PENDING);
  Call waits(job.engines[2], KPS_BROADCAST, {2}, "", KPS_FIRST_PRESENT);
  REQUIRE(asks.wait() == KPS_DONE);
  REQUIRE(kps_contributors(asks.exchange) == 2);
  int32_t rank;
  int64_t rows;
  kps_contribution(asks.exchange, 1, &rank, &rows);
  CHECK(std::pair(rank, rows) == std::pair<int32_t, int64_t>(2, 0));
  CHECK(Call(job.engines[1], KPS_BROADCAST, {1}, "", KPS_FIRST_PRESENT).wait() == KPS_DONE);
  CHECK((waits.wait() == KPS_DONE && waits.values == Floats{1}));
  Call second(job.engines[1], KPS_BARRIER, {0}), third(job.engines[2], KPS_BARRIER, {0});
}

TEST_CASE("asynchronous updates from threads all arrive") {
  for (const Layout& layout : kLayouts) {
    Job job(layout);
    const auto send = [&](int rank, int op, Floats& weights) {
      const Floats changes(weights.size(), job.workers);
      const int64_t shape = weights.size();
      const kps_tensor tensors[] = {
          {weights.data(), weights.data(), 4 * weights.size(), "float32", &shape, 1, "", ""},
          {changes.data(), nullptr, 4 * weights.size(), "float32", &shape, 1, "", ""}};
      const kps_request request{
          "",      "test", op, KPS_FLOAT32, 0, op == KPS_UPDATE ? 2 : 1, 2, tensors, 7 + rank, 0, 0,
          nullptr, 0,      0,  nullptr,     0};
      kps_exchange* exchange = kps_start(job.engines[rank], &request);
      CHECK(kps_wait(exchange, kPatience) == KPS_DONE);
      kps_release(exchange);
    };
    std::vector<std::thread> threads;
    for (int rank = 0; rank < job.workers; ++rank) {
      threads.emplace_back([&, rank] {
        Floats weights(100'003, 1000);
        for (int update = 0; update <= 3 * rank; ++update) send(rank, KPS_UPDATE, weights);
        Call(job.engines[rank], KPS_BARRIER, {0}).wait();
        send(rank, KPS_PULL, weights);
        CHECK(weights == Floats(100'003, 1000 + 3 * job.workers * (job.workers - 1) / 2));
        Call(job.engines[rank], KPS_SUM, {0}).wait();
      });
    }
    for (std::thread& thread : threads) thread.join();
    job.finish();
  }
}

TEST_CASE("gathers join parts of any size") {
  for (const Layout& layout : kLayouts) {
    Job job(layout);
    std::deque<Call> calls;
    Floats expected;
    for (int rank = 0; rank < job.workers; ++rank) {
      const Floats part = ramp(rank % 2 ? 0 : 100'003 * (rank + 1), rank + 1);
      expected.insert(expected.end(), part.begin(), part.end());
      calls.emplace_back(job.engines[rank], KPS_GATHER, part);
    }
    for (Call& call : calls) {
      REQUIRE(call.wait() == KPS_DONE);
      uint64_t bytes;
      const auto* joined = static_cast<const float*>(kps_gathered(call.exchange, &bytes));
      CHECK(Floats(joined, joined + bytes / 4) == expected);
    }
    job.finish();
  }
}

TEST_CASE("an all-to-all in place, and a scattered sum, give each worker its own part") {
  for (const Layout& layout : kLayouts) {
    for (const int part : {3, 100'003}) {
      Job job(layout);
      std::deque<Call> swaps, sums;
      for (int rank = 0; rank < job.workers; ++rank) {
        const Floats own = ramp(part * job.workers, rank + 1);
        swaps.emplace_back(job.engines[rank], KPS_ALLTOALL, own);
        sums.emplace_back(job.engines[rank], KPS_SUM, own, "", KPS_SCATTER);
      }
      const auto part_of = [&](const Floats& whole, int rank) {
        return Floats(whole.begin() + rank * part, whole.begin() + (rank + 1) * part);
      };
      const Floats total = ramp(part * job.workers, job.workers * (job.workers + 1) / 2);
      for (int rank = 0; rank < job.workers; ++rank) {
        REQUIRE((swaps[rank].wait() == KPS_DONE && sums[rank].wait() == KPS_DONE));
        CHECK(part_of(sums[rank].values, rank) == part_of(total, rank));
        for (int from = 0; from < job.workers; ++from) {
          CHECK(part_of(swaps[rank].values, from) ==
                part_of(ramp(part * job.workers, from + 1), rank));
        }
      }
      job.finish();
    }
  }
}

TEST_CASE("rows are averaged, whether they travel as rows or as their table") {
  for (int64_t table_rows : {1'000'000, 3000}) {
    Job job(kLayouts[3]);
    std::vector<int64_t> indices(3000);
    std::iota(indices.rbegin(), indices.rend(), 0);
    std::vector<kps_exchange*> exchanges;
    for (int rank = 0; rank < job.workers; ++rank) {
      const Floats values(3000 * 3, rank);
      const int64_t shape[] = {3000, 3};
      const kps_tensor tensors[] = {
          {indices.data(), nullptr, 3000 * 8, "int64", shape, 1, "", ""},
          {values.data(), nullptr, 3000 * 12, "float32", shape, 2, "", ""}};
      const kps_request request{"", "test", KPS_ROWS, KPS_FLOAT32, 0, 2, table_rows, tensors,
                                0,  0,      0,        nullptr,     0, 0, nullptr,    0};
      exchanges.push_back(kps_start(job.engines[rank], &request));
    }
    for (kps_exchange* exchange : exchanges) {
      REQUIRE(kps_wait(exchange, kPatience) == KPS_DONE);
      const int64_t* merged;
      const void* rows;
      REQUIRE(kps_rows(exchange, &merged, &rows) == 3000);
      CHECK(std::equal(indices.rbegin(), indices.rend(), merged));
      CHECK(std::count(static_cast<const float*>(rows), static_cast<const float*>(rows) + 9000,
                       2) == 9000);
      kps_release(exchange);
    }
    job.finish();
  }
}

TEST_CASE("the others go on without a worker that has ended its round, or are stopped by it") {
  for (const Layout& layout : kLayouts) {
    Job job(layout);
    for (int absence : {KPS_GO_ON, KPS_CANCEL, KPS_GO_ON}) {
      std::deque<Call> calls, barriers;
      barriers.emplace_back(job.engines[0], KPS_BARRIER, Floats{0}, "", absence);
      for (int rank = 1; rank < job.workers; ++rank) {
        calls.emplace_back(job.engines[rank], KPS_MEAN, Floats(kLarge, rank));
      }
      for (int rank = 1; rank < job.workers; ++rank) {
        Call& call = calls[rank - 1];
        CHECK(call.wait() == (absence == KPS_GO_ON ? KPS_DONE : KPS_CANCELLED));
        CHECK(call.values == Floats(kLarge, absence == KPS_GO_ON ? job.workers / 2.0 : rank));
        barriers.emplace_back(job.engines[rank], KPS_BARRIER, Floats{0});
      }
      for (Call& barrier : barriers) {
        CHECK(barrier.wait() == KPS_DONE);
        CHECK(kps_contributors(barrier.exchange) == job.workers);
      }
    }
    job.finish();
  }
}

TEST_CASE("an urgent exchange overtakes one that is under way") {
  Job job(kLayouts[1]);
  std::deque<Call> bulk, urgent;
  std::vector<Floats> ready(job.workers, Floats(100'000));
  for (kps_engine* engine : {job.engines[1], job.engines[2]}) {
    bulk.emplace_back(engine, KPS_SUM, Floats(30'000'000, 1), "bulk", 0, 1);
    urgent.emplace_back(engine, KPS_SUM, Floats(100'000), "urgent");
  }
  bulk.emplace_back(job.engines[0], KPS_SUM, Floats(30'000'000, 1), "bulk", 0, 1);
  urgent.emplace_back(job.engines[0], KPS_SUM, std::move(ready[0]), "urgent");
  int urgent_when_bulk_ended = -1;
  std::pair context(&urgent_when_bulk_ended, urgent[0].exchange);
  const auto look = [](void* pointer) {
    auto [outcome, exchange] = *static_cast<decltype(context)*>(pointer);
    *outcome = kps_wait(exchange, 0);
  };
  kps_when_over(bulk[0].exchange, look, &context);
  for (Call& call : bulk) call.wait();
  job.finish();
  CHECK(urgent_when_bulk_ended == KPS_DONE);
}

TEST_CASE("a task that closes in mid-exchange is named by all, and no buffer is touched after") {
  for (const Layout& layout : kLayouts) {
    for (size_t victim : {size_t{0}, layout.hosts.size() - 1}) {
      Job job(layout);
      std::deque<Call> calls;
      for (int i = 0; i < 4 * job.workers; ++i) {
        calls.emplace_back(job.engines[i % job.workers], KPS_SUM, Floats(kLarge));
      }
      calls[0].wait();
      kps_close(std::exchange(job.engines[victim], nullptr));
      calls.clear();
      for (kps_engine* engine : job.engines) {
        if (!engine) continue;
        kps_error error;
        REQUIRE(kps_await_state(engine, KPS_CLOSED, kPatience) == KPS_CLOSED);
        REQUIRE(kps_failure(engine, &error) == KPS_PEER_LOST);
        CHECK(error.culprit == victim);
        CHECK(Call(engine, KPS_SUM, {1}).error().kind == KPS_PEER_LOST);
      }
    }
  }
}

TEST_CASE("a mismatch fails all workers, and a bad request only itself") {
  Job job(kLayouts[0]);
  CHECK(Call(job.engines[0], KPS_BROADCAST, {1}, "", 3).error().kind == KPS_CONFIG);
  CHECK(Call(nullptr, KPS_SUM, {1}).error().kind == KPS_CONFIG);
  std::deque<Call> calls;
  for (int rank = 0; rank < 3; ++rank)
    calls.emplace_back(job.engines[rank], KPS_SUM, Floats(rank ? 1 : kLarge));
  for (Call& call : calls) {
    CHECK(call.wait() == KPS_FAILED);
    CHECK(call.error().kind == KPS_MISMATCH);
  }
}

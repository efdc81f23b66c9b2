// Every kind of exchange, made again and again, and so past the negotiator.
#include <cmath>
#include <deque>
#include <functional>
#include <random>
#include <thread>

#include "job.h"

namespace {

void on_each(Job& job, const std::function<void(int, kps_engine*)>& script) {
  std::vector<std::thread> threads;
  for (int rank = 0; rank < job.workers; ++rank) {
    threads.emplace_back([&, rank] { script(rank, job.engines[rank]); });
  }
  for (std::thread& thread : threads) thread.join();
}

Floats gathered(Call& call) {
  CHECK(call.wait() == KPS_DONE);
  uint64_t bytes;
  const auto* joined = static_cast<const float*>(kps_gathered(call.exchange, &bytes));
  return Floats(joined, joined + bytes / 4);
}

Floats part_of(const Floats& whole, int rank, size_t size) {
  return Floats(whole.begin() + rank * size, whole.begin() + (rank + 1) * size);
}

uint64_t negotiated(const Job& job) {
  kps_stats stats;
  kps_read_stats(job.engines[0], &stats);
  return stats.negotiated;
}

void make_each_kind(kps_engine* engine, int rank, int workers, size_t part) {
  const Floats own = ramp(part * workers, rank + 1);
  Call swap(engine, KPS_ALLTOALL, own), sum(engine, KPS_SUM, own, "", KPS_SCATTER);
  Call copy(engine, KPS_BROADCAST, own, "", 1), alike(engine, KPS_GATHER, own, "alike");
  Call unlike(engine, KPS_GATHER, ramp(part * workers * rank, 1), "unlike");
  Call lossy(engine, KPS_MEAN, Floats(part, rank), "", 0, 0, KPS_ONE_BIT);
  Floats swapped, joined, uneven;
  for (int from = 0; from < workers; ++from) {
    const Floats theirs = ramp(own.size(), from + 1), piece = part_of(theirs, rank, part);
    const Floats longer = ramp(own.size() * from, 1);
    swapped.insert(swapped.end(), piece.begin(), piece.end());
    joined.insert(joined.end(), theirs.begin(), theirs.end());
    uneven.insert(uneven.end(), longer.begin(), longer.end());
  }
  const Floats total = ramp(own.size(), workers * (workers + 1) / 2);
  CHECK((swap.wait() == KPS_DONE && swap.values == swapped));
  CHECK((sum.wait() == KPS_DONE && part_of(sum.values, rank, part) == part_of(total, rank, part)));
  CHECK((copy.wait() == KPS_DONE && copy.values == ramp(own.size(), 2)));
  CHECK((gathered(alike) == joined && gathered(unlike) == uneven && lossy.wait() == KPS_DONE));
}

}  // namespace

TEST_CASE("no kind of exchange needs the negotiator once it has been made twice") {
  for (const Layout& layout : kLayouts) {
    for (const size_t part : {4099, 100'003}) {
      Job job(layout);
      const auto twice = [&](int rank, kps_engine* engine) {
        for (int i = 0; i < 2; ++i) make_each_kind(engine, rank, job.workers, part);
      };
      on_each(job, twice);
      const uint64_t before = negotiated(job);
      on_each(job, twice);
      CHECK((before > 0 && negotiated(job) == before));
      job.finish();
    }
  }
}

TEST_CASE("gathers are right whenever their sizes change, and whoever is absent") {
  for (const Layout& layout : kLayouts) {
    Job job(layout);
    on_each(job, [&](int rank, kps_engine* engine) {
      std::mt19937 shared(2);
      std::vector<size_t> sizes(job.workers, 9000);
      for (int step = 0; step < 40; ++step) {
        const size_t size = std::vector<size_t>{0, 5, 9000, 9001, 150'000}[shared() % 5];
        const int change = shared() % 8, other = shared() % job.workers;
        if (change == 0) sizes.assign(job.workers, size);
        if (change == 1) sizes[other] = size;
        Floats expected;
        for (int from = 0; from < job.workers; ++from) {
          const Floats part = ramp(change == 2 && from == other ? 0 : sizes[from], from + step);
          expected.insert(expected.end(), part.begin(), part.end());
        }
        if (change != 2 || rank != other) {
          Call call(engine, KPS_GATHER, ramp(sizes[rank], rank + step));
          CHECK(gathered(call) == expected);
        }
        if (change == 2) CHECK(Call(engine, KPS_BARRIER, {0}).wait() == KPS_DONE);
      }
    });
    job.finish();
  }
}

TEST_CASE("residuals do not depend on the threads, or on an offer that was taken back") {
  for (const int codec : {KPS_ONE_BIT, KPS_TOP_K}) {
    Floats first;
    for (const auto& [threads, overflows] : {std::pair(1, false), {1, true}, {3, true}}) {
      Job job({{0, 1, 1}, {2, 1, 1}, 3, threads});
      for (int step = 0; step < 5; ++step) {
        if (step == 3 && !overflows) continue;
        std::deque<Call> calls;
        for (int rank = 0; rank < job.workers; ++rank) {
          Floats values = ramp(kLarge, 0.1 * step - rank);
          if (step == 3 && rank == 2) {  // The others' first chunks are on their way by now.
            CHECK(kps_wait(calls[0].exchange, 0.05) == KPS_PENDING);
            values[0] = INFINITY;
          }
          calls.emplace_back(job.engines[rank], KPS_MEAN, values, "", 0, 0, codec);
        }
        for (Call& call : calls) REQUIRE(call.wait() == KPS_DONE);
        if (step == 3) CHECK(calls[0].values[0] == INFINITY);
        if (step == 4 && first.empty()) first = calls[0].values;
        if (step == 4) CHECK(calls[0].values == first);
      }
      job.finish();
    }
  }
}

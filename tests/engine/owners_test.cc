// Exchanges whose spans belong to owners.
#include <deque>

#include "job.h"

namespace {

using Spans = std::vector<kps_span>;

// Uneven ones, in no order of their owners.
Spans spans_of(size_t count, int workers, bool seconds) {
  Spans spans;
  for (int64_t left = count, i = 0; left > 0; ++i) {
    const int64_t size = std::min<int64_t>(left, 1 + count / 9 * (i % 3)), owner = i * 3 % workers;
    spans.push_back({4 * size, owner, seconds && workers > 1 ? (owner + 1) % workers : -1});
    left -= size;
  }
  return spans;
}

Floats held_by(int rank, const Spans& spans, const Floats& whole) {
  Floats own;
  auto at = whole.begin();
  for (const kps_span& span : spans) {
    if (span.owner == rank || span.second == rank) own.insert(own.end(), at, at + span.bytes / 4);
    at += span.bytes / 4;
  }
  return own;
}

struct Owned {
  Owned(Job& job, int rank, int op, const Spans& spans, const Floats& whole)
      : input(op == KPS_BROADCAST ? held_by(rank, spans, whole) : whole),
        output(op == KPS_BROADCAST ? whole.size() : held_by(rank, spans, whole).size(), -1) {
    const int64_t shape = whole.size();
    const kps_tensor tensor{
        input.data(), output.data(), whole.size() * 4, "float32", &shape, 1, "", ""};
    kps_request request{};
    request.name = KPS_OWNERS;
    request.title = "test";
    request.op = op;
    request.dtype = KPS_FLOAT32;
    request.tensor_count = 1;
    request.tensors = &tensor;
    request.spans = spans.data();
    request.span_count = spans.size();
    exchange = kps_start(job.engines[rank], &request);
  }
  Owned(const Owned&) = delete;
  ~Owned() {
    wait();
    kps_release(exchange);
  }
  int wait() { return kps_wait(exchange, kPatience); }

  Floats input, output;
  kps_exchange* exchange;
};

}  // namespace

TEST_CASE("holders get their spans of a sum, and all get each span from its owner") {
  for (const Layout& layout : kLayouts) {
    Job job(layout);
    for (const auto& [size, seconds] : {std::pair{7, true}, {150'001, false}, {300'001, true}}) {
      const Spans spans = spans_of(size, job.workers, seconds);
      const Floats sum = ramp(size, job.workers * (job.workers + 1) / 2);
      std::deque<Owned> sums, spreads;
      for (int rank = 0; rank < job.workers; ++rank) {
        sums.emplace_back(job, rank, KPS_SUM, spans, ramp(size, rank + 1));
        spreads.emplace_back(job, rank, KPS_BROADCAST, spans, sum);
      }
      for (int rank = 0; rank < job.workers; ++rank) {
        CHECK((sums[rank].wait() == KPS_DONE && sums[rank].output == held_by(rank, spans, sum)));
        CHECK((spreads[rank].wait() == KPS_DONE && spreads[rank].output == sum));
      }
    }
    job.finish();
  }
}

TEST_CASE("an absent owner takes part, cancels, or is named") {
  const Spans spans{{400, 0, -1}, {400, 1, -1}};
  for (int absence : {KPS_AS_OWNER, KPS_CANCEL, KPS_GO_ON}) {
    Job job({{0, 1}, {1, 1}, 2});
    Call absent(job.engines[1], KPS_BARRIER, Floats{0}, "", absence);
    Owned present(job, 0, KPS_SUM, spans, ramp(200, 1));
    if (absence == KPS_GO_ON) {
      CHECK(present.wait() == KPS_FAILED);
      continue;
    }
    if (absence == KPS_AS_OWNER) {
      CHECK(Call(job.engines[0], KPS_SUM, Floats{1}).wait() == KPS_DONE);
      CHECK(Owned(job, 1, KPS_SUM, spans, ramp(200, 2)).wait() == KPS_DONE);
    }
    CHECK(present.wait() == (absence == KPS_CANCEL ? KPS_CANCELLED : KPS_DONE));
    CHECK(present.output == ramp(100, absence == KPS_CANCEL ? 0 : 3));
    CHECK(Call(job.engines[0], KPS_BARRIER, Floats{0}).wait() == KPS_DONE);
    job.finish();
  }
}

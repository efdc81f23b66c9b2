// Exchanges of device memory between processes: pipeline-test CUDA_LIBRARY NCCL_LIBRARY
// A case that needs more GPUs than there are, or one of the test double's faults, is skipped.
#include <algorithm>
#include <csignal>
#include <numeric>
#include <random>

#include "crew.h"
#include "double.h"

namespace {

constexpr int kRounds = 3;
struct Call {
  int op;
  int64_t count;
};
const std::vector<Call> kCalls = {{KPS_SUM, 0},
                                  {KPS_SUM, 7},
                                  {KPS_MAX, 70'001},
                                  {KPS_MEAN, 100'003},
                                  {KPS_BROADCAST, 70'003},
                                  {KPS_SUM, 1'100'009}};
constexpr uint64_t kRoundBytes = 4 * 1'340'023;

Libraries libraries;

template <typename Function>
Function* control(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen(libraries.cuda.c_str(), RTLD_NOW), name));
}
#define DOUBLE(name) control<decltype(double_##name)>("double_" #name)
bool on_double = false;

// Every worker starts the calls in an order of its own. Their inputs are late, as gradients are.
// `mishap` happens on its stream, once all are started and before their inputs come.
void exchange_round(Worker& worker, int round, int workers, void (*mishap)() = nullptr) {
  std::vector<int> order(kCalls.size());
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), std::mt19937(worker.rank * kRounds + round));
  struct Flight {
    float* values;
    void* data;
    kps_exchange* exchange;
  };
  std::vector<Flight> flights(kCalls.size());
  for (int k : order) {
    const int64_t count = kCalls[k].count;
    flights[k] = {worker.pinned(count + 1), worker.allocate(4 * count + 4), nullptr};
    for (int64_t i = 0; i < count; ++i) flights[k].values[i] = (i + round) % 97 * (worker.rank + 1);
  }
  std::vector<void*> buffers;
  for (const Call& call : kCalls) buffers.push_back(worker.allocate(4 * call.count + KPS_GPU_ROOM));
  static std::atomic<bool> all_started;
  all_started = false;
  const auto compute = [](void* then) {
    while (!all_started && (then || on_double)) usleep(1000);
    usleep(then ? 300'000 : 100'000);
    if (then) reinterpret_cast<void (*)()>(then)();
  };
  REQUIRE(worker.cuda.cudaLaunchHostFunc(worker.stream, compute, reinterpret_cast<void*>(mishap)) ==
          0);
  for (int k : order) {
    const auto [op, count] = kCalls[k];
    worker.copy(flights[k].data, flights[k].values, 4 * count);
    flights[k].exchange = worker.start(std::to_string(k), op, flights[k].data, count, buffers[k]);
  }
  all_started = true;
  for (int k : order) worker.await(flights[k].exchange);
  for (int k : order) {
    worker.collect(flights[k].exchange, flights[k].data, kCalls[k].count);
    worker.copy(flights[k].values, flights[k].data, 4 * kCalls[k].count);
  }
  worker.finish();
  const float sum = workers * (workers + 1) / 2;
  for (int k : order) {
    const int op = kCalls[k].op;
    const float factor = op == KPS_SUM    ? sum
                         : op == KPS_MEAN ? sum / workers
                         : op == KPS_MAX  ? workers
                                          : 2;
    // NCCL's mean multiplies each input by a rounded reciprocal.
    const float tolerance = op == KPS_MEAN ? 1e-3 : 0;
    bool is_right = true;
    for (int64_t i = 0; i < kCalls[k].count; ++i) {
      is_right &= std::abs(flights[k].values[i] - (i + round) % 97 * factor) <= tolerance;
    }
    REQUIRE(is_right);
  }
}

void train(Worker& worker) {
  for (int round = 0; round < kRounds; ++round) exchange_round(worker, round, worker.size);
}

uint64_t bytes_sent(const Worker& worker) {
  kps_stats stats;
  kps_read_stats(worker.engine, &stats);
  return stats.bytes_sent;
}

void barrier(Worker& worker, int absence = KPS_GO_ON) {
  const int64_t length = 0;
  const kps_tensor nothing{nullptr, nullptr, 0, "uint8", &length, 1, "", ""};
  kps_request request{};
  request.name = request.title = "barrier";
  request.op = KPS_BARRIER;
  request.argument = absence;
  request.tensor_count = 1;
  request.tensors = &nothing;
  REQUIRE(kps_wait(kps_start(worker.engine, &request), kPatience) == KPS_DONE);
}

constexpr int64_t kPart = 300'007;

// The result for one tensor, in which each worker's part holds 10 times its rank plus the sender's.
const float* exchange_parts(Worker& worker, int op, int64_t argument = 0) {
  const int64_t count = kPart * worker.size;
  float* const values = worker.pinned(count);
  for (int64_t i = 0; i < count; ++i) values[i] = i / kPart * 10 + worker.rank;
  void* const data = worker.allocate(4 * count);
  worker.copy(data, values, 4 * count);
  const kps_tensor tensor{data, nullptr, uint64_t(4 * count), "float32", &count, 1, "", ""};
  const kps_request request{"", "parts", op, KPS_FLOAT32, 0, 1, argument, &tensor,
                            0,  0,       0,  nullptr,     0, 0, nullptr,  0};
  worker.collect(kps_gpu_start(worker.engine, &request, worker.allocate(4 * count + KPS_GPU_ROOM),
                               worker.stream, false),
                 data, count);
  worker.copy(values, data, 4 * count);
  worker.finish();
  return values;
}

void scatter_and_join(Worker& worker) {
  const float* const swapped = exchange_parts(worker, KPS_ALLTOALL);
  const float* const summed = exchange_parts(worker, KPS_SUM, KPS_SCATTER) + worker.rank * kPart;
  for (int64_t i = 0; i < 4 * kPart; ++i) REQUIRE(swapped[i] == 10 * worker.rank + i / kPart);
  for (int64_t i = 0; i < kPart; ++i) REQUIRE(summed[i] == 40 * worker.rank + 6);
  if (worker.rank < 2) REQUIRE(exchange_parts(worker, KPS_MEAN)[kPart] == (10 + 11) / 4.0);
  barrier(worker, KPS_AS_ZEROS);
}

// Between hosts these have no token.
void small_means(Worker& worker) {
  constexpr int64_t kCount = 24 << 10;
  float* const values = worker.pinned(kCount);
  void *const data = worker.allocate(4 * kCount), *const room =
                                                      worker.allocate(4 * kCount + KPS_GPU_ROOM);
  const auto mean = [&] {
    std::fill_n(values, kCount, worker.rank + 1);
    worker.copy(data, values, 4 * kCount);
    worker.collect(worker.start("", KPS_MEAN, data, kCount, room), data, kCount);
    worker.copy(values, data, 4 * kCount);
    worker.finish();
    REQUIRE(values[0] == values[kCount - 1]);
    return values[0];
  };
  for (int i = 0; i < 3; ++i) REQUIRE(mean() == 2.5);
  kps_stats stats;
  kps_read_stats(worker.engine, &stats);
  REQUIRE(stats.negotiated == 0);
  if (worker.rank < 2) REQUIRE(mean() == (1 + 2) / 4.0);
  barrier(worker, KPS_AS_ZEROS);
}

int occurrences(const std::string& log, const std::string& part) {
  int count = 0;
  for (size_t at = 0; (at = log.find(part, at)) != std::string::npos; ++at) ++count;
  return count;
}

using Judge = std::function<bool(const Outcome&)>;

// All end well, and say why they do without NCCL if and only if there is a reason.
Judge succeeds(const std::string& reason = "") {
  return [=](const Outcome& outcome) {
    return *std::max_element(outcome.statuses.begin(), outcome.statuses.end()) == 0 &&
           occurrences(outcome.log, "not NCCL") == !reason.empty() &&
           outcome.log.find(reason) != std::string::npos;
  };
}

bool shows_a_race(const Outcome& outcome) {
  return occurrences(outcome.log, "is_right") + occurrences(outcome.log, "data race") > 0;
}

Judge breaks(const std::string& rule) {
  return [=](const Outcome& outcome) { return occurrences(outcome.log, "RULE: " + rule) == 1; };
}

Judge all_say(int count, const std::string& part) {
  return
      [=](const Outcome& outcome) { return occurrences(outcome.log, "FAILED " + part) == count; };
}

std::function<void(Worker&)> with_fault(Fault fault, int rank) {
  return [=](Worker& worker) {
    if (worker.rank == rank) DOUBLE(set_fault)(fault);
    train(worker);
  };
}

// Stream 0 is the worker's own. The pipeline then makes those for copies out, copies back and NCCL.
std::function<void(Worker&)> without_waits_on(int stream) {
  return [=](Worker& worker) {
    DOUBLE(ignore_waits_on)(stream);
    train(worker);
  };
}

struct Case {
  const char* name;
  Layout layout;
  std::function<void(Worker&)> body;
  Judge judge = succeeds();
  bool needs_double = false;
  const char* nccl = nullptr;
};

const Layout kApart{{0, 1, 2}, {0, 0}}, kOneHost{{0, 0}, {0, 1}},
    kTwoHosts{{0, 0, 2, 2}, {0, 1, 0, 1}};

const std::vector<Case> kCases = {
    {"hosts with one GPU stage through reused pinned memory", kApart,
     [](Worker& worker) {
       train(worker);
       // The test's own buffers are a round's bytes each time, and blocks are powers of two.
       REQUIRE(!on_double || DOUBLE(pinned_bytes)() < (kRounds + 2) * kRoundBytes);
     }},
    {"one host uses NCCL alone", kOneHost,
     [](Worker& worker) {
       train(worker);
       REQUIRE(bytes_sent(worker) < kRounds * kRoundBytes / 8);  // The broadcast.
     }},
    {"each GPU of a host pushes and pulls its slice", kTwoHosts,
     [](Worker& worker) {
       train(worker);
       REQUIRE(!on_double || DOUBLE(collectives)() == 6 + kRounds * 3 * 2);
     }},
    {"hosts differ in their number of GPUs", {{0, 1, 0, 1, 1, 5, 6}, {0, 0, 1, 1, 2, 0}}, train},
    {"the others go on without a worker that has ended its round", kTwoHosts,
     [](Worker& worker) {
       exchange_round(worker, 0, 4);
       if (worker.rank < 3) exchange_round(worker, 1, 3);
       barrier(worker);
       exchange_round(worker, 2, 4);
     }},
    {"each gets its own part, and a host that has joined counts as zeros", kTwoHosts,
     scatter_and_join},
    {"a small exchange between hosts goes past the negotiator", kTwoHosts, small_means},
    {"workers share a GPU", {{0, 0}, {0, 0}}, train, succeeds("share a GPU")},
    {"there is no NCCL", kOneHost, train, succeeds("has no NCCL"), false, "libabsent.so"},
    {"a lost peer ends a wait in NCCL", kOneHost,
     [](Worker& worker) {
       exchange_round(worker, 0, 2);
       // Its stream dies with the inputs still to come, so the other's all-reduce never ends.
       exchange_round(worker, 1, 2, worker.rank == 1 ? +[] { void(raise(SIGKILL)); } : nullptr);
     },
     all_say(1, "task 1 at here")},
    {"NCCL's sums are wrong", kTwoHosts, with_fault(Fault::kNcclSums, 3),
     succeeds("sums are wrong"), true},
    {"NCCL hangs",
     {{0, 0}, {0, 1}, 16},
     with_fault(Fault::kNcclHangs, 1),
     succeeds("did not finish"),
     true},
    {"an abort hangs", kOneHost, with_fault(Fault::kAbortHangs, 1), succeeds(), true},
    {"it shows if a thread has not made the device current", kOneHost,
     [](Worker& worker) { std::thread([&] { worker.allocate(4); }).join(); },
     breaks("the wrong device is current"), true},
    {"it shows if a blocking communicator is aborted",
     {{0}, {0}},
     [](Worker&) {
       const kps::nvidia::Nccl nccl(libraries.nccl);
       kps::nvidia::UniqueId id;
       kps::nvidia::Config config;
       config.blocking = 1;
       void* handle;
       nccl.ncclGetUniqueId(&id);
       nccl.ncclCommInitRankConfig(&handle, 1, id, 0, &config);
       nccl.ncclCommAbort(handle);
     },
     breaks("a blocking communicator is aborted"),
     true},
    {"a GPU fails", kTwoHosts,
     [](Worker& worker) {
       exchange_round(worker, 0, 4);
       const auto fail = +[] { DOUBLE(set_fault)(Fault::kDevice); };
       exchange_round(worker, 1, 4, worker.rank == 2 ? fail : nullptr);
     },
     all_say(4, "task 2 at here has a fault on its GPU"), true},
    {"it shows if copies do not wait for the inputs", kApart, without_waits_on(1), shows_a_race,
     true},
    {"it shows if NCCL does not wait for the inputs", kOneHost, without_waits_on(3), shows_a_race,
     true},
    {"it shows if copies do not wait for NCCL", kTwoHosts, without_waits_on(1), shows_a_race, true},
};

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) return std::puts("Pass the CUDA runtime's library and NCCL's."), 2;
  libraries = {arguments[1], arguments[2]};
  const int gpus = count_gpus(libraries);
  if (gpus == 0) return 0;
  on_double = libraries.cuda == libraries.nccl;
  int failures = 0;
  for (const Case& each : kCases) {
    const std::vector<int>& used = each.layout.gpus;
    const int needed = 1 + *std::max_element(used.begin(), used.end());
    if (needed > gpus || (each.needs_double && !on_double)) {
      std::printf("skip %s: it needs %s\n", each.name,
                  each.needs_double ? "the test double" : "more GPUs");
      continue;
    }
    const Outcome outcome =
        run_job({libraries.cuda, each.nccl ? each.nccl : libraries.nccl}, each.layout, each.body);
    const bool may_break = occurrences(each.name, "it shows") > 0;
    const bool passed = each.judge(outcome) && (may_break || !occurrences(outcome.log, "RULE"));
    std::printf("%s %s\n%s", passed ? "ok  " : "FAIL", each.name,
                passed ? "" : outcome.log.c_str());
    failures += !passed;
  }
  return failures > 0;
}

// The C interface: turns handles into objects, and exceptions into errors.
#include <sys/eventfd.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>

#include "base/interrupts.h"
#include "gpu/pipeline.h"
#include "handles.h"
#include "rdma/rdma_mesh.h"

using kps::Failure;
using kps::report;

struct kps_engine {
  kps_engine(const char* ip, int port) : listeners(ip, port), local_name(listeners.local_name) {}

  kps::Listeners listeners;
  kps::KeptLinks inherited;
  std::shared_ptr<kps::Store> store;
  const std::string local_name;
  const std::shared_ptr<kps::Counters> counters = std::make_shared<kps::Counters>();
  std::shared_ptr<kps::Node> node;
  std::shared_ptr<kps::Pipeline> pipeline, host_pipeline;
};

namespace {

// The ops have no engine in hand. They hold on to this copy, so kps_close cannot free it under
// them.
struct Default {
  std::shared_ptr<kps::Node> node;
  std::shared_ptr<kps::Counters> counters;
  std::shared_ptr<kps::Pipeline> pipeline, host_pipeline;
};
std::shared_ptr<Default>& default_engine = *new std::shared_ptr<Default>;
std::atomic<pid_t> default_pid{0};
std::atomic<int64_t> default_count{0};
std::atomic<int32_t> checkers{0};
std::atomic<kps::Device*> gpu{nullptr};

Default choose(const kps_engine* engine) {
  if (engine && engine->node)
    return {engine->node, engine->counters, engine->pipeline, engine->host_pipeline};
  if (default_pid != 0 && default_pid != getpid()) {
    throw Failure(KPS_CONFIG, "A forked child cannot take part in exchanges; only its parent can.");
  }
  const std::shared_ptr<Default> chosen = std::atomic_load(&default_engine);
  if (engine || !chosen)
    throw Failure(KPS_CONFIG, "This process is in no job. Call kps.init() first.");
  return *chosen;
}

kps::Device& opened_gpu() {
  if (!gpu) throw Failure(KPS_CONFIG, "No GPU has been opened.");
  return *gpu;
}

template <typename Submit>
kps_exchange* start(kps_engine* engine, const kps_request& request, Submit submit) try {
  auto handle = std::make_unique<kps_exchange>();
  try {
    const Default chosen = choose(engine);
    const auto exchange = std::make_shared<kps::Exchange>(chosen.counters);
    exchange->prepare(request, chosen.node->plan());
    handle->exchange = exchange;
    submit(chosen, *handle);
  } catch (...) {
    if (!handle->exchange) handle->exchange = std::make_shared<kps::Exchange>();
    handle->exchange->finish(KPS_FAILED, kps::current_failure());
  }
  return handle.release();
} catch (...) {
  return nullptr;
}

}  // namespace

std::shared_ptr<kps::Node> kps::default_node() {
  return std::atomic_load(&default_engine) ? choose(nullptr).node : nullptr;
}

int kps::report(const Failure& failure, kps_error* error) {
  if (failure.kind == KPS_NO_ERROR) return KPS_NO_ERROR;
  error->kind = failure.kind;
  error->culprit = failure.culprit;
  std::snprintf(error->message, sizeof error->message, "%s", failure.message.c_str());
  return failure.kind;
}

int32_t kps_wire_version(void) { return kps::kWireVersion; }

int32_t kps_try_rdma(const char* ip, kps_rdma_device* found, kps_error* error) try {
  const kps::Endpoint endpoint("this machine", ip,
                               kps::map_for_card(kps::RdmaMesh::kRegisteredBytes));
  std::snprintf(found->provider, sizeof found->provider, "%s", endpoint.provider().c_str());
  std::snprintf(found->device, sizeof found->device, "%s", endpoint.device().c_str());
  return KPS_NO_ERROR;
} catch (...) {
  return report(kps::current_failure(), error);
}

kps_engine* kps_open(const char* ip, int32_t port, kps_error* error) try {
  return new kps_engine(ip, port);
} catch (...) {
  report(kps::current_failure(), error);
  return nullptr;
}

int32_t kps_data_port(const kps_engine* engine) { return engine->listeners.port; }

const char* kps_local_name(const kps_engine* engine) { return engine->local_name.c_str(); }

void kps_inherit(kps_engine* engine, kps_engine* last) {
  if (last->node) engine->inherited = last->node->bequeath();
  engine->store = last->store;
}

int32_t kps_join(kps_engine* engine, const kps_plan* plan, kps_error* error) try {
  if (engine->node) throw Failure(KPS_CONFIG, "This engine has joined a job already.");
  if (!engine->store)
    engine->store = std::make_shared<kps::Store>(kps::Plan(*plan).who(plan->self));
  engine->node =
      std::make_shared<kps::Node>(*plan, std::move(engine->listeners), std::move(engine->inherited),
                                  engine->counters, engine->store);
  engine->pipeline = std::make_shared<kps::Pipeline>(engine->node);
  engine->host_pipeline = std::make_shared<kps::Pipeline>(engine->node);
  return KPS_NO_ERROR;
} catch (...) {
  return report(kps::current_failure(), error);
}

int32_t kps_await_state(kps_engine* engine, int32_t state, double seconds) {
  return engine->node ? engine->node->await_state(state, seconds) : KPS_CLOSED;
}

void kps_leave(kps_engine* engine) {
  if (engine->node) engine->node->leave();
}

void kps_stay_for_groups(kps_engine* engine) {
  if (engine->node) engine->node->stay_for_groups();
}

void kps_abort(kps_engine* engine, int32_t kind, const char* message) {
  if (engine->node) engine->node->abort(kind, message);
}

void kps_give_notice(kps_engine* engine) {
  if (engine->node) engine->node->give_notice();
}

int32_t kps_heed_notices(kps_engine* engine, int32_t heed) {
  return engine->node && engine->node->heed_notices(heed);
}

void kps_watch_interrupts(void) { kps::watch_interrupts(); }

void kps_clear_interrupt(void) { kps::clear_interrupt(); }

int32_t kps_failure(const kps_engine* engine, kps_error* error) {
  return engine->node ? report(engine->node->failure(), error) : KPS_NO_ERROR;
}

int32_t kps_doubts(const kps_engine* engine, int32_t task) {
  return engine->node && engine->node->doubts(task);
}

void kps_read_stats(const kps_engine* engine, kps_stats* stats) {
  const kps::Counters& counters = *engine->counters;
  *stats = {counters.bytes_sent,    counters.bytes_received,      counters.bytes_served,
            counters.exchanges,     counters.cancelled,           counters.wait_nanoseconds,
            counters.chunked_bytes, counters.chunked_nanoseconds, counters.steps,
            counters.stalls,        counters.negotiated};
}

void kps_set_earlier_steps(kps_engine* engine, uint64_t steps) {
  engine->counters->earlier_steps = steps;
}

void kps_count_step(kps_engine* engine) { ++engine->counters->steps; }

void kps_survey(kps_engine* engine, int32_t in_full) {
  if (engine->node) engine->node->survey(in_full ? kps::Account::kFull : kps::Account::kBrief);
}

uint64_t kps_accounts(kps_engine* engine, int32_t last, char* json, uint64_t room) try {
  const std::string all = engine->node ? engine->node->board().accounts(last) : "[]";
  if (all.size() <= room) all.copy(json, room);
  return all.size();
} catch (...) {
  return 0;
}

void kps_note_script(kps_engine* engine, const char* script, int64_t started) try {
  if (engine->node) engine->node->board().note_script(script, started);
} catch (...) {
}

void kps_note_stacks(kps_engine* engine, const char* stacks) try {
  if (engine->node) engine->node->board().note_stacks(stacks);
} catch (...) {
}

void kps_dump_stacks_on(int32_t signal, int32_t fd) { kps::Board::dump_stacks_on(signal, fd); }

int32_t kps_add_checkers(int32_t change) { return checkers += change; }

void kps_set_default(kps_engine* engine) {
  default_pid = getpid();
  ++default_count;
  std::atomic_store(&default_engine, std::make_shared<Default>(choose(engine)));
}

int64_t kps_default_count(void) { return default_count; }

void kps_close(kps_engine* engine) {
  const std::shared_ptr<Default> chosen = std::atomic_load(&default_engine);
  if (chosen && chosen->node == engine->node) std::atomic_store(&default_engine, {});
  if (engine->node) engine->node->stop();
  if (engine->pipeline) engine->pipeline->stop();
  if (engine->host_pipeline) engine->host_pipeline->stop();
  delete engine;
}

kps_exchange* kps_start(kps_engine* engine, const kps_request* request) {
  return kps_start_weighted(engine, request, 1);
}

kps_exchange* kps_start_weighted(kps_engine* engine, const kps_request* request, double count) {
  return start(engine, *request, [count](const Default& chosen, kps_exchange& handle) {
    handle.exchange->announce.count = count;
    handle.exchange->inspect_input();
    handle.node = chosen.node;
    chosen.node->submit(handle.exchange, /*may_help=*/true);
  });
}

kps_exchange* kps_try(kps_engine* engine, const kps_request* request, const void* input,
                      void* output) {
  kps_tensor tensor = request->tensors[0];
  tensor.input = input;
  tensor.output = output;
  kps_request own = *request;
  own.tensors = &tensor;
  kps_exchange* const handle = kps_start(engine, &own);
  if (!handle || kps_wait(handle, 1e-6) != KPS_DONE) return handle;
  kps_release(handle);
  return reinterpret_cast<kps_exchange*>(KPS_DONE);
}

int32_t kps_wait(kps_exchange* handle, double seconds) {
  return handle->exchange->wait(seconds, [handle] {
    if (const auto node = handle->node.lock()) node->help(*handle->exchange);
  });
}

void kps_when_over(kps_exchange* handle, void (*callback)(void*), void* context) {
  if (const auto node = handle->node.lock(); node && !handle->exchange->is_over()) {
    node->stop_helping();
  }
  // The callback may release the handle.
  const std::shared_ptr<kps::Exchange> exchange = handle->exchange;
  exchange->when_over([=] { callback(context); });
}

void kps_signal_when_over(kps_exchange* handle, int32_t fd) {
  const auto signal = [](void* context) { eventfd_write(reinterpret_cast<intptr_t>(context), 1); };
  kps_when_over(handle, signal, reinterpret_cast<void*>(intptr_t{fd}));
}

void kps_keep_input(kps_exchange* handle) try {
  if (handle->on_gpu.empty()) handle->exchange->keep_input();  // Else its buffer is the result.
} catch (...) {
}

void kps_exchange_error(const kps_exchange* handle, kps_error* error) {
  report(handle->exchange->failure(), error);
}

int32_t kps_contributors(const kps_exchange* handle) { return handle->exchange->members.size(); }

void kps_contribution(const kps_exchange* handle, int32_t i, int32_t* rank, int64_t* rows) {
  const kps::Member& member = handle->exchange->members[i];
  *rank = member.rank;
  *rows = member.rows;
}

const void* kps_gathered(const kps_exchange* handle, uint64_t* bytes) {
  *bytes = handle->exchange->output.size();
  return handle->exchange->output.data();
}

int64_t kps_rows(kps_exchange* handle, const int64_t** indices, const void** rows) try {
  const auto [index_bytes, value_bytes] = handle->exchange->mean_rows();
  *indices = reinterpret_cast<const int64_t*>(index_bytes.data());
  *rows = value_bytes.data();
  return index_bytes.size() / sizeof(int64_t);
} catch (...) {
  return -1;
}

void kps_release(kps_exchange* handle) { delete handle; }

int64_t kps_round_trip(int32_t kind, double parameter, const float* values, float* residual,
                       uint64_t count, uint64_t seed, float* decoded) try {
  const kps::Codec codec{kind, parameter};
  if (!codec || !codec.is_valid()) return -1;
  const kps::Bytes input(const_cast<float*>(values), 4 * count), output(decoded, 4 * count);
  const kps::Bytes encoded = kps::Bytes::allocate(codec.encoded_size(kps::kMaxChunk));
  for (uint64_t at = 0; at < input.size(); at += kps::kMaxChunk) {
    const uint64_t size = std::min(kps::kMaxChunk, input.size() - at);
    codec.encode(input.slice(at, size), 1, residual ? residual + at / 4 : nullptr, {seed, at, 0},
                 encoded.data());
    codec.decode(encoded.data(), 1, false, {seed, at, 0}, output.slice(at, size));
  }
  return codec.encoded_size(input.size());
} catch (...) {
  return -1;
}

int32_t kps_gpu_open(const char* cuda_library, const char* nccl_library, int32_t ordinal,
                     kps_error* error) try {
  if (!gpu) gpu = new kps::Device(cuda_library, nccl_library, ordinal);
  return KPS_NO_ERROR;
} catch (...) {
  return report(kps::current_failure(), error);
}

kps_exchange* kps_gpu_start(kps_engine* engine, const kps_request* request, void* buffer,
                            void* stream, int32_t rehearsal) {
  return start(engine, *request, [&](const Default& chosen, kps_exchange& handle) {
    auto* const first = static_cast<uint8_t*>(buffer);
    uint8_t* place = first;
    for (int i = 0; i < request->tensor_count; place += request->tensors[i++].bytes) {
      handle.on_gpu.push_back({place, request->tensors[i].bytes});
    }
    const kps::Plan& plan = chosen.node->plan();
    const bool is_of_host = handle.exchange->announce.key.group == plan.workers_beside(plan.self);
    (is_of_host ? chosen.host_pipeline : chosen.pipeline)
        ->start(opened_gpu(), handle.exchange, first, stream, rehearsal);
  });
}

int32_t kps_gpu_collect(kps_exchange* handle, void* const* outputs, void* done, void* stream,
                        kps_error* error) try {
  const kps::Device& device = opened_gpu();
  device.activate();
  for (const kps::Span& result : handle->on_gpu) {
    device.copy(*outputs++, result.data, result.size, stream);
  }
  if (done) device.fill(done, handle->exchange->wait(0) == KPS_DONE, 1, stream);
  return KPS_NO_ERROR;
} catch (...) {
  return report(kps::current_failure(), error);
}

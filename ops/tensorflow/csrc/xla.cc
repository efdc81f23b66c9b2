// The ops as XLA custom calls on the CPU. ../xla.py and ../tables.py emit them, and order them.
#include <cstring>

#include "calls.h"

namespace kps_ops {
namespace {

struct Started {
  int op;
  std::vector<uint64_t> sizes;
  std::unique_ptr<char[]> copy;  // An operand is valid only during its call.
  uint64_t table_rows = 0, row_bytes = 0;
  ExchangePtr exchange;
};

// Operands: a token, all dimensions of all tensors, the tensors, and any count. Results: the
// handle, twice.
void start(void** results, const void** operands, const std::string& text) {
  const Spec spec(text);
  auto started = std::make_unique<Started>();
  started->op = spec.op;
  std::vector<kps_tensor> described;
  const auto* shape = static_cast<const int64_t*>(operands[1]);
  uint64_t total = 0;
  for (size_t i = 0; i < spec.tensors.size(); ++i) {
    const int dimensions = spec.tensors[i].shape.size();
    started->row_bytes = spec.tensors[i].element_bytes;
    for (int d = 1; d < dimensions; ++d) started->row_bytes *= shape[d];
    const uint64_t bytes = started->row_bytes * (dimensions ? shape[0] : 1);
    described.push_back(spec.describe(i, operands[2 + i], nullptr, bytes, shape, dimensions));
    started->sizes.push_back(bytes);
    total += bytes;
    shape += dimensions;
  }
  if (spec.same_size()) {
    started->copy.reset(new char[total]);
    char* place = started->copy.get();
    for (kps_tensor& tensor : described) {
      if (tensor.bytes) std::memcpy(place, tensor.input, tensor.bytes);
      tensor.input = tensor.output = place;
      place += tensor.bytes;
    }
  } else {
    started->table_rows = spec.argument;  // The engine has merged the rows when start returns.
  }
  const void* count = spec.weighted ? operands[2 + described.size()] : nullptr;
  started->exchange.reset(spec.start(described, count));
  if (!started->exchange) throw std::bad_alloc();
  const int64_t handle = Handles<Started>::put(std::move(started));
  for (int i : {0, 1}) *static_cast<int64_t*>(results[i]) = handle;
}

// Shapes are static in XLA, so rows come back as their whole table.
void write_table(Started& started, int outcome, char* table) {
  const int64_t* indices = nullptr;
  const void* values = nullptr;
  const int64_t rows =
      outcome == KPS_FAILED ? 0 : kps_rows(started.exchange.get(), &indices, &values);
  if (rows < 0) throw std::bad_alloc();
  std::memset(table, 0, started.table_rows * started.row_bytes);
  for (int64_t i = 0; i < rows; ++i) {
    if (uint64_t(indices[i]) >= started.table_rows)
      throw std::runtime_error("kps: A row is out of range.");
    std::memcpy(table + indices[i] * started.row_bytes,
                static_cast<const char*>(values) + i * started.row_bytes, started.row_bytes);
  }
}

// Operands: the handle, and a token. Results: a token, done, and the tensors.
void wait(void** results, const void** operands, const std::string&) {
  const int64_t handle = *static_cast<const int64_t*>(operands[0]);
  const auto started = Handles<Started>::take(handle);
  if (!started) throw std::runtime_error(kNotStarted);
  const int outcome = await(started->exchange.get());
  *static_cast<int64_t*>(results[0]) = handle;
  *static_cast<bool*>(results[1]) = outcome == KPS_DONE;
  if (started->op == KPS_ROWS)
    return write_table(*started, outcome, static_cast<char*>(results[2]));
  const char* place = started->copy.get();
  for (size_t i = 0; i < started->sizes.size(); place += started->sizes[i++]) {
    if (started->sizes[i]) std::memcpy(results[2 + i], place, started->sizes[i]);
  }
}

// An exchange with spans, from its start to its end, since copies would double the memory.
// Operands: a token, the tensors, and any count. Results: a token, done, and the tensors.
void exchange(void** results, const void** operands, const std::string& text) {
  const Spec spec(text);
  std::vector<kps_tensor> described;
  for (size_t i = 0; i < spec.tensors.size(); ++i) {
    described.push_back(spec.describe(i, operands[1 + i], results[2 + i], 0, nullptr, 0));
  }
  const void* count = spec.weighted ? operands[1 + described.size()] : nullptr;
  const ExchangePtr started(spec.start(described, count));
  if (!started) throw std::bad_alloc();
  *static_cast<bool*>(results[1]) = await(started.get()) == KPS_DONE;
  *static_cast<int64_t*>(results[0]) = 0;
}

// Operands: a token, some sizes, and the tensors. The sizes are the number of tensors, the bytes of
// the result, and those of each tensor. Results: a token, and the result.
void tables(void** results, const void** operands, const std::string& text) {
  const auto* sizes = static_cast<const uint64_t*>(operands[1]);
  std::vector<kps_buffer> given;
  for (size_t i = 2; i < 2 + sizes[0]; ++i)
    given.push_back({const_cast<void*>(operands[i]), sizes[i]});
  *static_cast<int64_t*>(results[0]) = 0;
  run_on_tables(text, given, {results[1], sizes[1]});
}

template <void (*kCall)(void**, const void**, const std::string&)>
void target(void* results, const void** operands, const char* config, size_t config_size,
            XlaCustomCallStatus* status) {
  reporting_to(status,
               [&] { kCall(static_cast<void**>(results), operands, {config, config_size}); });
}

const bool registered = register_target("kps_xla_start", target<start>, "Host") &&
                        register_target("kps_xla_wait", target<wait>, "Host") &&
                        register_target("kps_xla_exchange", target<exchange>, "Host") &&
                        register_target("kps_xla_tables", target<tables>, "Host");

}  // namespace
}  // namespace kps_ops

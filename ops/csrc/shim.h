// What the native ops of all frameworks share.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <sstream>
#include <stdexcept>
#include <string>
#include <unordered_map>
#include <vector>

#include "kps.h"

namespace kps_ops {

// What is known of an exchange when it is traced. ops/arguments.py writes it, one field a line.
struct Spec {
  struct Tensor {
    std::string dtype, label, note;
    int element_bytes = 0;
    std::vector<int64_t> shape;  // -1 for a length that is not known.
    int64_t own = 0;             // With spans, how many of its values this worker holds.
  };

  explicit Spec(const std::string& text) {
    std::istringstream in(text);
    size_t count = 0;
    std::getline(in, name);
    std::getline(in, title);
    (in >> op >> dtype >> priority >> argument >> rehearsal >> weighted >> has_room >> stream >>
     codec >> codec_parameter >> count >> group_size);
    for (int i = 0; i < group_size; ++i) in >> group.emplace_back();
    size_t span_count = 0;
    for (in >> span_count; span_count-- && in;) {
      kps_span& span = spans.emplace_back();
      in >> span.bytes >> span.owner >> span.second;
    }
    in.ignore();
    while (count-- && in) {
      Tensor& tensor = tensors.emplace_back();
      size_t dimensions = 0;
      in >> tensor.dtype >> tensor.element_bytes >> tensor.own >> dimensions;
      while (dimensions-- && in) in >> tensor.shape.emplace_back();
      in.ignore();
      std::getline(in, tensor.label);
      std::getline(in, tensor.note);
    }
  }

  // Whether the result has the input's size, so that the caller supplies its memory.
  bool same_size() const { return op != KPS_GATHER && op != KPS_ROWS && op != KPS_ALLTOALLV; }

  // Only with spans.
  std::vector<int64_t> result_shape(size_t i) const {
    return op == KPS_BROADCAST ? tensors[i].shape : std::vector{tensors[i].own};
  }

  kps_tensor describe(size_t i, const void* input, void* output, uint64_t bytes,
                      const int64_t* shape, int dimensions) const {
    const Tensor& t = tensors[i];
    if (!spans.empty()) {  // The input may be only this worker's part.
      shape = t.shape.data();
      dimensions = t.shape.size();
      bytes = t.element_bytes;
      for (int64_t length : t.shape) bytes *= length;
    }
    return {input, output,     bytes,           t.dtype.c_str(),
            shape, dimensions, t.label.c_str(), t.note.c_str()};
  }

  kps_request request(const std::vector<kps_tensor>& described) const {
    return {name.c_str(),
            title.c_str(),
            op,
            dtype,
            priority,
            int(described.size()),
            argument,
            described.data(),
            stream,
            codec,
            codec_parameter,
            group.data(),
            group_size,
            0,
            spans.data(),
            int(spans.size())};
  }

  kps_exchange* start(const std::vector<kps_tensor>& described, const void* count) const {
    const kps_request made = request(described);
    return kps_start_weighted(nullptr, &made, weighted ? *static_cast<const float*>(count) : 1);
  }

  std::string name, title;
  int op = 0, dtype = 0, priority = 0, rehearsal = 0, codec = 0;
  int weighted = 0;  // Whether a float32 count follows the tensors.
  int has_room = 0;  // Whether the buffer to work in does, on a GPU.
  int64_t argument = 0, stream = 0;
  double codec_parameter = 0;
  int group_size = 0;
  std::vector<int32_t> group;
  std::vector<kps_span> spans;
  std::vector<Tensor> tensors;
};

struct Release {
  void operator()(kps_exchange* exchange) const { kps_release(exchange); }
};
using ExchangePtr = std::unique_ptr<kps_exchange, Release>;

// Exchanges between their start and their wait. A graph carries only the number.
template <typename Started>
class Handles {
 public:
  // Returns `handle` or, if that is 0, a new one.
  static int64_t put(std::unique_ptr<Started> started, int64_t handle = 0) {
    Handles& all = instance();
    std::lock_guard<std::mutex> lock(all.mutex_);
    if (const int64_t count = kps_default_count(); count != all.default_count_) {
      // A step that failed in an earlier generation never reached some of its waits.
      all.default_count_ = count;
      for (auto entry = all.open_.begin(); entry != all.open_.end();) {
        const bool over = kps_wait(entry->second->exchange.get(), 0) != KPS_PENDING;
        entry = over ? all.open_.erase(entry) : std::next(entry);
      }
    }
    if (handle == 0) handle = ++all.last_;
    all.open_[handle] = std::move(started);
    return handle;
  }

  static std::unique_ptr<Started> take(int64_t handle) {
    Handles& all = instance();
    std::lock_guard<std::mutex> lock(all.mutex_);
    auto node = all.open_.extract(handle);
    return node ? std::move(node.mapped()) : nullptr;
  }

 private:
  static Handles& instance() {
    // Never destroyed: the engine may still write to them.
    static Handles* const all = new Handles;
    return *all;
  }

  std::mutex mutex_;
  std::unordered_map<int64_t, std::unique_ptr<Started>> open_;
  int64_t last_ = 0, default_count_ = 0;
};

constexpr char kOutOfMemory[] = "kps.KpsError: The kps engine ran out of memory.";
constexpr char kNotStarted[] = "kps.KpsError: This exchange was never started.";

// As Python would print it.
inline std::string text_of(const kps_error& error) {
  static const char* const kNames[] = {"Kps",      "Config", "Mismatch", "PeerLost",
                                       "Deadline", "Kps",    "Kps"};
  return std::string("kps.") + kNames[error.kind] + "Error: " + error.message;
}

inline std::string error_of(const kps_exchange* exchange) {
  kps_error error{};
  kps_exchange_error(exchange, &error);
  return text_of(error);
}

// Returns the outcome. A failure is not thrown while a caller has promised to check the job.
inline int await(kps_exchange* exchange) {
  int outcome;  // The engine keeps the deadline.
  while ((outcome = kps_wait(exchange, 60)) == KPS_PENDING) continue;
  if (outcome == KPS_FAILED && kps_add_checkers(0) == 0)
    throw std::runtime_error(error_of(exchange));
  if (outcome == KPS_FAILED) kps_keep_input(exchange);
  return outcome;
}

// The same for a call on tables, which is over when it returns.
inline void run_on_tables(const std::string& text, const std::vector<kps_buffer>& operands,
                          kps_buffer result) {
  kps_error error;
  const bool lenient = kps_add_checkers(0) > 0;
  if (kps_table_run(text.c_str(), operands.data(), operands.size(), result, lenient, &error)) {
    throw std::runtime_error(text_of(error));
  }
}

}  // namespace kps_ops

#include "exchange/exchange.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/clock.h"
#include "base/json.h"

namespace kps {
namespace {

std::string form_of(const kps_tensor& tensor, bool any_length) {
  if (tensor.note && *tensor.note) return tensor.note;
  std::string form = std::string(tensor.dtype) + " (";
  for (int i = 0; i < tensor.dimensions; ++i) {
    form += i ? ", " : "";
    form += i == 0 && any_length ? "*" : std::to_string(tensor.shape[i]);
  }
  return form + (tensor.dimensions == 1 ? ",)" : ")");
}

void require(bool holds, const char* otherwise) {
  if (!holds) throw Failure(KPS_CONFIG, otherwise);
}

Ranks group_of(const kps_request& request, const Plan& plan) {
  if (request.group_size == KPS_THIS_HOST) return plan.workers_beside(plan.self);
  Ranks group(request.group, request.group + request.group_size);
  if (group.empty()) return group;
  require(group[0] >= 0 && group.back() < plan.worker_count &&
              std::adjacent_find(group.begin(), group.end(), std::greater_equal()) == group.end(),
          "A group's ranks must be the job's, and must rise.");
  require(plan.place_in(group, plan.self) >= 0, "This worker is no member of that group.");
  require(request.op < KPS_UPDATE, "Asynchronous updates take no group.");
  return group;
}

void check(const kps_request& request, int worker_count) {
  const int op = request.op, dtype = request.dtype;
  require(KPS_SUM <= op && op <= KPS_PULL && KPS_BYTES <= dtype && dtype <= KPS_INT64,
          "The exchange has an unknown operation or dtype.");
  const bool is_float = KPS_FLOAT16 <= dtype && dtype <= KPS_FLOAT64;
  require(!reduces(op) || dtype != KPS_BYTES, "Only numbers can be reduced.");
  require((op != KPS_MEAN && op != KPS_ROWS) || is_float, "Only floats can be averaged.");
  require(op != KPS_ALIKE || dtype == KPS_FLOAT32, "Only float32 can be compared.");
  require(Codec{request.codec, request.codec_parameter}.is_valid(), "The codec is unknown.");
  require(op < KPS_UPDATE || (is_float && request.stream != 0 &&
                              (op == KPS_PULL || request.tensor_count % 2 == 0)),
          "An update takes a stream, and as many changes as weights, all floats.");
  if (gathers(op) || op == KPS_ALLTOALL || (reduces(op) && request.argument == KPS_SCATTER)) {
    require(request.tensor_count == (op == KPS_ROWS || op == KPS_ALLTOALLV ? 2 : 1) &&
                request.tensors[request.tensor_count - 1].dimensions > 0,
            "This exchange takes one tensor that has a first dimension.");
  }
  if (op == KPS_BROADCAST &&
      (request.argument < KPS_FIRST_PRESENT || request.argument >= worker_count)) {
    throw Failure(KPS_CONFIG, text("root_rank is ", request.argument,
                                   ", but the job's ranks are 0 to ", worker_count - 1, "."));
  }
}

// The first of an update's buckets is titled like "gradients 1/4".
bool begins_step(const Announce& announce) {
  return announce.op != KPS_BROADCAST && announce.title.find(" 1/") != std::string::npos;
}

bool all_zero(const uint8_t* data, uint64_t size) {
  return size == 0 || (data[0] == 0 && std::memcmp(data, data + 1, size - 1) == 0);
}

}  // namespace

void Exchange::prepare(const kps_request& request, const Plan& plan) {
  const Ranks& ranks = plan.members_of(announce.key.group = group_of(request, plan));
  const int worker_count = ranks.size();
  check(request, worker_count);
  rank_ = plan.self;
  place_ = plan.place_in(announce.key.group, rank_);
  announce.timeout = request.timeout;
  announce.key.name = request.name;
  announce.title = request.title;
  announce.op = request.op;
  announce.dtype = request.dtype;
  announce.priority = request.priority;
  const bool has_root = request.op == KPS_BROADCAST && request.argument >= 0;
  announce.argument = has_root ? ranks[request.argument] : request.argument;
  announce.stream = request.stream;
  announce.codec = {request.codec, request.codec_parameter};
  if (request.op == KPS_ROWS) {
    prepare_rows(request);
  } else if (request.span_count > 0) {
    return prepare_spans(request, worker_count);
  } else {
    for (int i = request.op == KPS_ALLTOALLV; i < request.tensor_count; ++i) {
      const kps_tensor& tensor = request.tensors[i];
      require(tensor.bytes % size_of(request.dtype) == 0,
              "A tensor's size does not fit its dtype.");
      if (request.op == KPS_UPDATE && 2 * i >= request.tensor_count) {
        changes_.append(tensor.input, tensor.bytes);
        continue;
      }
      const bool any_length = gathers(request.op) && !announce.is_even();
      announce.tensors.push_back({form_of(tensor, any_length), tensor.label});
      input.append(tensor.input, tensor.bytes);
      if (tensor.dimensions > 0) announce.rows = tensor.shape[0];
      if (!gathers(request.op)) output.append(tensor.output, tensor.bytes);
      if (announce.is_even()) output.append(tensor.output, tensor.bytes * worker_count);
    }
  }
  if (is_all_to_all(request.op)) prepare_splits(request, worker_count);
  require(request.op != KPS_UPDATE || changes_.size() == input.size(),
          "The changes differ in size from the weights.");
  announce.bytes = input.size();
}

void Exchange::prepare_splits(const kps_request& request, int worker_count) {
  std::vector<int32_t>& splits = announce.splits;
  if (request.op == KPS_ALLTOALLV) {
    const auto* given = static_cast<const int32_t*>(request.tensors[0].input);
    splits.assign(given, given + request.tensors[0].bytes / sizeof(int32_t));
  } else {
    splits.assign(worker_count, announce.rows / worker_count);
  }
  if (int(splits.size()) != worker_count || *std::min_element(splits.begin(), splits.end()) < 0 ||
      std::accumulate(splits.begin(), splits.end(), int64_t{0}) != announce.rows) {
    throw Failure(KPS_CONFIG,
                  text("alltoall cannot divide ", announce.rows, " rows among ", worker_count,
                       " workers as ", listed(splits), ". Pass splits that add up to them."));
  }
}

void Exchange::prepare_spans(const kps_request& request, int worker_count) {
  const bool spreads = request.op == KPS_BROADCAST;
  require((spreads || reduces(request.op)) && announce.key.group.empty() && !request.stream,
          "Only a plain reduction or broadcast among all workers takes spans.");
  const kps_span *span = request.spans, *const last = span + request.span_count;
  for (int i = 0; i < request.tensor_count; ++i) {
    const kps_tensor& tensor = request.tensors[i];
    uint64_t covered = 0, own = 0;
    for (; covered < tensor.bytes && span != last; covered += span++->bytes) {
      require(span->bytes > 0 && span->bytes % size_of(request.dtype) == 0 && span->owner >= 0 &&
                  std::max(span->owner, span->second) < worker_count,
              "The optimizer's state was divided for other workers than the job has now.");
      announce.holdings.push_back({uint64_t(span->bytes), int(span->owner), int(span->second)});
      own += announce.holdings.back().is_held_by(rank_) ? span->bytes : 0;
    }
    require(covered == tensor.bytes, "The spans do not cover the tensors.");
    announce.tensors.push_back({form_of(tensor, false), tensor.label});
    announce.bytes += tensor.bytes;
    input.append(tensor.input, spreads ? own : tensor.bytes);
    output.append(tensor.output, spreads ? tensor.bytes : own);
  }
}

void Exchange::inspect_input() {
  if (announce.op == KPS_ALLTOALL && input.data() == output.data()) {
    input = Bytes::copy_of(input.view());
  }
  announce.encodable = announce.codec && announce.stream != 0 && announce.op <= KPS_MEAN &&
                       announce.dtype == KPS_FLOAT32 && announce.codec.can_encode(input);
}

void Exchange::go_alone(int64_t update) {
  announce.update = update;
  if (announce.op == KPS_UPDATE) {
    input = changes_;
    return;
  }
  input = Bytes::allocate(input.size());  // A pull is an update that changes nothing.
  std::memset(input.data(), 0, input.size());
}

void Exchange::prepare_rows(const kps_request& request) {
  const kps_tensor &indices = request.tensors[0], &values = request.tensors[1];
  const uint64_t count = values.shape[0];
  require(indices.bytes == count * sizeof(int64_t), "Each row needs one int64 index.");
  table_ = {request.dtype, request.argument, uint64_t(size_of(request.dtype))};
  for (int i = 1; i < values.dimensions; ++i) table_.row_bytes *= values.shape[i];

  std::vector<Row> rows;
  for (uint64_t i = 0; i < count; ++i) {
    const Row row{static_cast<const int64_t*>(indices.input)[i],
                  static_cast<const uint8_t*>(values.input) + i * table_.row_bytes};
    if (row.index < 0 || row.index >= table_.rows) {
      throw Failure(KPS_CONFIG, text("The gradient of ", values.label, " has row ", row.index,
                                     ", but that table has ", table_.rows, " rows."));
    }
    if (!all_zero(row.values, table_.row_bytes)) rows.push_back(row);
  }
  input = merge_rows(table_, std::move(rows), 1);
  announce.dense_bytes = table_.bytes();
  announce.tensors.push_back(
      {text(form_of(values, true), " of a table with ", table_.rows, " rows"), values.label});
}

void Exchange::go_dense() {
  output = input = spread_rows(table_, input);
  announce.op = KPS_MEAN;
  announce.bytes = input.size();
  announce.key.name.append("\0dense", 6);  // No caller's name can hold a zero byte.
}

void Exchange::keep_input() {
  if (!announce.holdings.empty()) {
    for (uint64_t at = 0; announce.op != KPS_BROADCAST && at < output.size();) {
      const auto piece = output.piece_at(at);
      std::memset(piece.data, 0, piece.size);
      at += piece.size;
    }
    return;
  }
  if (gathers(announce.op) && !announce.is_even()) output = Bytes::allocate(input.size());
  output.slice(0, input.size()).copy_from(input);
  members = {{rank_, announce.bytes, announce.rows}};
  if (announce.op != KPS_ALLTOALLV) return;
  members.clear();
  for (int32_t rows : announce.splits) members.push_back({int(members.size()), 0, rows});
}

void Exchange::make_room(const Match& match, int rank) {
  uint64_t size = 0;
  for (const Part& part : match.parts) size += part.is_for(rank) ? part.range.size() : 0;
  if (gathers(match.op) && !announce.is_even()) output = Bytes::allocate_result(size);
  if (match.op == KPS_ALLTOALLV) {
    for (Member& member : members) member.rows = member.splits.at(place_);
  }
  if (match.zeros) dilution = double(members.size()) / (members.size() + match.zeros);
  if (match.ruling != kAnswered) return;
  const Bytes answer(const_cast<char*>(match.data.data()), match.data.size());
  for (const Part& part : match.parts) {
    if (!part.is_for(rank)) continue;
    const uint64_t length = part.range.size();
    output.slice(part.out, length).copy_from(answer.slice(part.range.begin, length));
  }
}

std::pair<Bytes, Bytes> Exchange::mean_rows() {
  if (mean_rows_) return *mean_rows_;
  if (announce.op == KPS_MEAN) {
    const Bytes indices = Bytes::allocate(table_.rows * sizeof(int64_t));
    auto* first = reinterpret_cast<int64_t*>(indices.data());
    std::iota(first, first + table_.rows, 0);
    return mean_rows_.emplace(indices, output);
  }
  std::vector<Row> rows;
  uint64_t offset = 0;
  const std::vector<double> factors = factors_of(members);
  for (size_t i = 0; i < members.size(); offset += members[i++].bytes) {
    unpack_rows(table_, output.slice(offset, members[i].bytes), factors[i] * dilution, rows);
  }
  const Bytes packed = merge_rows(table_, std::move(rows), members.size());
  const uint64_t split = packed.size() / table_.packed_row_bytes() * sizeof(int64_t);
  return mean_rows_.emplace(packed.slice(0, split), packed.slice(split, packed.size() - split));
}

void Exchange::finish(int outcome, Failure failure) {
  if (outcome == KPS_DONE && announce.op == KPS_MEAN && dilution != 1) {
    reduce({announce.dtype, KPS_SUM, 1, {dilution}}, {output}, output);
  }
  std::unique_lock lock(mutex_);
  // Workers compare these numbers to see who got furthest, so they leave out what only some do.
  if (const bool is_of_all = announce.key.group.empty(); is_of_all && outcome == KPS_DONE) {
    counters_->exchanges += !announce.is_poll() && announce.op != KPS_ASK;
    counters_->rounds += announce.op == KPS_BARRIER;
    counters_->steps += begins_step(announce);
  } else if (is_of_all && outcome == KPS_CANCELLED) {
    ++counters_->cancelled;
  }
  if (callback_) count_wait(awaited_since_);
  outcome_ = outcome;
  failure_ = std::move(failure);
  const std::function<void()> callback = std::move(callback_);
  lock.unlock();
  over_.notify_all();
  if (callback) callback();
}

int Exchange::wait(double seconds, const std::function<void()>& help) {
  if (is_over() || seconds <= 0) return outcome_;
  const double since = now();
  counters_->waits.change(+1, since);
  if (help) help();
  std::unique_lock lock(mutex_);
  const double left = since + seconds - now();
  if (left > 0)
    over_.wait_for(lock, std::chrono::duration<double>(left), [&] { return is_over(); });
  count_wait(since);
  return outcome_;
}

void Exchange::count_wait(double since) {
  const double time = now();
  counters_->wait_nanoseconds += (time - since) * 1e9;
  counters_->waits.change(-1, time);
}

void Exchange::when_over(std::function<void()> callback) {
  std::unique_lock lock(mutex_);
  if (outcome_ == KPS_PENDING) {
    callback_ = std::move(callback);
    counters_->waits.change(+1, awaited_since_ = now());
    return;
  }
  lock.unlock();
  callback();
}

Failure Exchange::failure() const {
  std::lock_guard lock(mutex_);
  return failure_;
}

}  // namespace kps

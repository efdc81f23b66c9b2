#include "tables/client.h"

#include <cmath>

namespace kps {
namespace {

// Workers compare it through the mean of their gradients.
float mark_of(const kps_table& table) { return (1 + mix(table.id) % 1021) / 1024.f; }

void require(bool holds) {
  if (!holds) throw Failure(KPS_INTERNAL, "A table's op has the wrong operands.");
}

}  // namespace

// One kps_table_run, whose words and operands are taken in their order.
struct Client::Call {
  template <typename T>
  T word() {
    T value{};
    require(bool(words >> value));
    return value;
  }

  template <typename T>
  const T* operand(uint64_t count) {
    require(next != end && next->bytes >= count * sizeof(T));
    return static_cast<const T*>(next++->data);
  }

  float* result(uint64_t count) {
    require(output.bytes == count * sizeof(float));
    return static_cast<float*>(output.data);
  }

  // With `picky`, a key that the table cannot have is an error, and else it is left out.
  std::vector<int64_t> keys(const kps_table& table, bool picky = true) {
    const int key_bytes = word<int>();
    const int64_t exact_below = word<int64_t>();
    require(next != end && (key_bytes == 4 || key_bytes == 8));
    const uint64_t count = next->bytes / key_bytes;
    std::vector<int64_t> keys(count);
    key_bytes == 4 ? std::copy_n(operand<int32_t>(count), count, keys.data())
                   : std::copy_n(operand<int64_t>(count), count, keys.data());
    const auto is_rounded = [&](int64_t key) {
      return exact_below > 0 && (key >= exact_below || key <= -exact_below);
    };
    const auto is_wrong = [&](int64_t key) {
      return is_rounded(key) || (table.input_dim > 0 && uint64_t(key) >= uint64_t(table.input_dim));
    };
    const auto wrong = std::find_if(keys.begin(), keys.end(), is_wrong);
    const int64_t lowest = key_bytes == 4 ? INT32_MIN : INT64_MIN;
    if (picky && wrong != keys.end() && exact_below > 0 && *wrong == lowest) {
      throw Failure(KPS_CONFIG, text("The table '", table.name, "' was given a float that is NaN, ",
                                     "too large or no whole number.\n  Pass integers, with one of ",
                                     "your choice where a key is missing."));
    }
    if (picky && wrong != keys.end()) {
      throw Failure(KPS_CONFIG,
                    text("The table '", table.name, "' was given the key ", *wrong,
                         is_rounded(*wrong)
                             ? " as a float, which cannot tell it from its neighbours.\n  Pass "
                               "integers, and begin the model with keras.Input(shape, "
                               "dtype=\"int64\")."
                             : text(", but its keys are 0 to ", table.input_dim - 1,
                                    ".\n  Raise input_dim, or pass input_dim=None for any key.")));
    }
    keys.erase(std::remove_if(wrong, keys.end(), is_wrong), keys.end());
    return keys;
  }

  const Servers& servers;
  std::istream& words;
  const kps_buffer *next, *end;
  kps_buffer output;
  std::vector<Table*> tables;
};

void Client::define(const Servers& servers, int64_t handle, kps_table spec, int file,
                    bool changed) {
  Table table{};
  if (file >= 0) table.file.emplace(file, spec);
  table.spec = spec;
  table.changed_in = changed ? servers.store().number : 0;
  table.forget_rows();
  servers.store().is_in_use = true;
  std::lock_guard lock(mutex_);
  if (const auto old = tables_.find(handle); old != tables_.end()) {
    if (old->second.spec.id != spec.id) {
      release(servers, old->second);
    } else {
      table.gradients = std::move(old->second.gradients);
      table.pushed = old->second.pushed;
      table.committed = old->second.committed;
    }
  }
  tables_.insert_or_assign(handle, std::move(table));
}

void Client::forget(const Servers& servers, int64_t handle) {
  std::lock_guard lock(mutex_);
  if (const auto old = tables_.extract(handle)) release(servers, old.mapped());
}

void Client::release(const Servers& servers, const Table& table) try {
  if (table.changed_in && table.changed_in != servers.store().number) return;
  Servers::Requests requests;
  const int workers = servers.plan() ? servers.plan()->worker_count : 1;
  for (int task : Homes(servers.plan(), table.spec).tasks) {
    requests[task].begin_order(KPS_ORDER_RELEASE, table.spec, 0, workers);
  }
  servers.ask(requests, "dropping a table", false);
} catch (const Failure&) {  // The next generation drops what no worker has.
}

int Client::state(const Servers& servers, int64_t handle, kps_table& spec, kps_commit& last) {
  std::lock_guard lock(mutex_);
  const Table& table = tables_.at(handle);
  spec = table.spec;
  last = table.committed;
  return !table.changed_in ? 0 : table.changed_in == servers.store().number ? 1 : -1;
}

void Client::settle(const Servers& servers) {
  std::lock_guard lock(mutex_);
  servers.wait(std::exchange(commits_, {}));
}

void Client::run(const Servers& servers, std::istream& text, const kps_buffer* operands, int count,
                 kps_buffer result) {
  static const std::map<std::string, void (Client::*)(Call&)> kKinds = {
      {"prefetch", &Client::prefetch}, {"lookup", &Client::look_up}, {"keep", &Client::keep},
      {"push", &Client::push},         {"commit", &Client::commit},  {"write", &Client::write}};
  std::lock_guard lock(mutex_);
  Call call{servers, text, operands, operands + count, result, {}};
  const auto kind = kKinds.at(call.word<std::string>());
  for (int left = call.word<int>(); left > 0; --left) {
    call.tables.push_back(&table_of(servers, call.word<int64_t>()));
  }
  require(!call.tables.empty());
  (this->*kind)(call);
}

Client::Table& Client::table_of(const Servers& servers, int64_t handle) {
  const auto found = tables_.find(handle);
  if (found == tables_.end()) {
    throw Failure(KPS_CONFIG, "This function uses a ShardedEmbedding that no longer exists.");
  }
  Table& table = found->second;
  const std::pair now(servers.store().number, servers.generation());
  if (table.changed_in && table.changed_in != now.first) {
    throw Failure(KPS_CONFIG,
                  text("The rows of the table '", table.spec.name,
                       "' are not in this job.\n  Call kps.init() before the table is filled, and "
                       "use or save it before kps.shutdown()."));
  }
  if (table.homed_in != now) {
    table.homes = Homes(servers.plan(), table.spec);
    table.homed_in = now;
    table.is_open = false;
    servers.store().is_in_use = true;
  }
  return table;
}

std::vector<std::vector<uint32_t>> Client::Table::divide(const std::vector<int64_t>& keys,
                                                         size_t first, bool to_all_copies) const {
  std::vector<std::vector<uint32_t>> parts(homes.tasks.size());
  for (size_t i = first; i < keys.size(); ++i) {
    for (int home : homes.of_bucket[bucket_of(keys[i], homes.of_bucket.size())]) {
      parts[home].push_back(i);
      if (!to_all_copies) break;
    }
  }
  return parts;
}

// All homes make a table before it changes on any. So one that lacks a changed table has lost it.
void Client::open(const Servers& servers, const std::vector<Table*>& tables) {
  Servers::Requests requests;
  for (const Table* table : tables) {
    require(!table->file);
    const Homes& homes = table->homes;
    for (size_t i = 0; !table->changed_in && !table->is_open && i < homes.tasks.size(); ++i) {
      std::vector<int32_t> own;
      for (size_t bucket = 0; bucket < homes.of_bucket.size(); ++bucket) {
        const std::vector<int>& all = homes.of_bucket[bucket];
        if (std::count(all.begin(), all.end(), i)) own.push_back(bucket);
      }
      if (own.size() % 2) own.push_back(own[0]);  // In place of the padding.
      Packer& request = requests[homes.tasks[i]];
      request.begin_order(KPS_ORDER_OPEN, table->spec);
      std::copy(own.begin(), own.end(), request.add<int32_t>(own.size()));
      request.end_order();
    }
  }
  servers.call(requests, "making a table");
  for (Table* table : tables) table->is_open = true;
}

// Gets the rows of the keys that are new in each table's cache. No table may be named twice.
void Client::pull(const Servers& servers, const std::vector<Table*>& tables) try {
  Servers::Requests requests;
  std::vector<std::vector<std::vector<uint32_t>>> parts;
  for (Table* table : tables) {
    KeyedRows& cache = table->cache;
    const size_t first = cache.seen.size();
    cache.make_room();
    parts.push_back(table->divide(cache.keys, table->file ? cache.keys.size() : first, false));
    for (size_t i = first; table->file && i < cache.keys.size(); ++i) {
      if (!table->file->read(cache.keys[i], cache.row(i))) {
        write_first_row(table->spec, cache.keys[i], cache.row(i));
      }
    }
    for (size_t home = 0; home < parts.back().size(); ++home) {
      if (parts.back()[home].empty()) continue;
      Packer& request = requests[table->homes.tasks[home]];
      request.begin_order(KPS_ORDER_PULL, table->spec, table->flags());
      request.put_keys(table->spec, cache.keys, parts.back()[home]);
      request.end_order();
    }
  }
  std::map<int, Unpacker> answers = servers.call(requests, "a pull of rows");
  for (size_t t = 0; t < tables.size(); ++t) {
    Table& table = *tables[t];
    const size_t width = table.spec.width;
    for (size_t home = 0; home < parts[t].size(); ++home) {
      const std::vector<uint32_t>& part = parts[t][home];
      if (part.empty()) continue;
      Unpacker& answer = answers.at(table.homes.tasks[home]);
      const PullHead& head = *answer.take<PullHead>();
      if (head.step > 0) table.spec.seed = head.seed;
      if (head.changed) table.changed_in = servers.store().number;
      const uint8_t* found = head.changed ? answer.take<uint8_t>(part.size()) : nullptr;
      const size_t count = found ? std::count(found, found + part.size(), 1) : 0;
      const float* rows = answer.take<float>(count * width);
      for (size_t i = 0; i < part.size(); ++i) {
        float* const row = table.cache.row(part[i]);
        if (found && found[i]) {
          copy_row(std::exchange(rows, rows + width), width, row);
        } else {
          write_first_row(table.spec, table.cache.keys[part[i]], row);
        }
      }
    }
  }
} catch (...) {
  for (Table* table : tables) table->forget_rows();
  throw;
}

void Client::prefetch(Call& call) {
  std::vector<Table*> distinct;
  for (Table* table : call.tables) {
    const bool is_first = !std::count(distinct.begin(), distinct.end(), table);
    if (is_first) {
      distinct.push_back(table);
      table->forget_rows();
    }
    std::vector<int64_t> keys = call.keys(table->spec, /*picky=*/false);
    std::vector<uint32_t> numbers = table->cache.numbers_of(keys);
    if (is_first) table->first = {std::move(keys), std::move(numbers), table->cache.keys.size()};
  }
  pull(call.servers, distinct);
  *call.result(1) = 0;
}

void Client::look_up(Call& call) {
  Table& table = *call.tables[0];
  const std::vector<int64_t> keys = call.keys(table.spec);
  const float* weight = call.operand<float>(KPS_LOOKUPS);
  if (std::any_of(weight, weight + KPS_LOOKUPS, [](float x) { return x != 0; })) {
    throw Failure(KPS_CONFIG,
                  text("The weight of the layer '", table.spec.name,
                       "' has been changed, but it only stands for the rows.\n  Train them with a "
                       "Keras optimizer, and set them with write_rows."));
  }
  const auto numbers =
      keys == table.first.keys ? table.first.numbers : table.cache.numbers_of(keys);
  if (table.cache.seen.size() < table.cache.keys.size()) pull(call.servers, {&table});
  float* rows = call.result(numbers.size() * table.spec.width);
  for (uint32_t number : numbers) rows = copy_row(table.cache.row(number), table.spec.width, rows);
}

void Client::keep(Call& call) {
  Table& table = *call.tables[0];
  const std::vector<int64_t> keys = call.keys(table.spec);
  const float* rows = call.operand<float>(keys.size() * table.spec.width);
  KeyedRows own;
  const bool is_first = keys == table.first.keys;
  if (is_first)
    own.keys.assign(table.cache.keys.begin(), table.cache.keys.begin() + table.first.distinct);
  table.gradients.keep(own.keys, is_first ? table.first.numbers : own.numbers_of(keys), rows,
                       table.spec.width, call.result(KPS_LOOKUPS));
}

void Client::push(Call& call) {
  const size_t count = call.tables.size();
  const double weight = *call.operand<float>(1);
  const float* receipts = call.operand<float>(count * KPS_LOOKUPS);
  float* probes = call.result(count * KPS_LOOKUPS);
  std::fill_n(probes, count * KPS_LOOKUPS, 0);
  open(call.servers, call.tables);
  Servers::Requests requests;
  for (Table* table : call.tables) {
    const auto [rows, factor] = table->gradients.redeem(receipts, table->spec);
    const bool is_finite =
        std::all_of(receipts, receipts + KPS_LOOKUPS, [](float x) { return std::isfinite(x); });
    probes[0] = is_finite ? 1 : NAN;
    probes[1] = mark_of(table->spec);
    probes += KPS_LOOKUPS;
    receipts += KPS_LOOKUPS;

    // Workers that miss steps wait at the round's end, so the present ones count alike.
    kps_commit& name = table->pushed;
    const uint32_t generation = call.servers.generation(), round = call.servers.round();
    name.number = name.generation == generation && name.round == round ? name.number + 1 : 0;
    name.generation = generation;
    name.round = round;

    const auto parts = table->divide(rows.keys, 0, true);
    for (size_t home = 0; home < parts.size(); ++home) {
      const std::vector<uint32_t>& part = parts[home];
      Packer& request = requests[table->homes.tasks[home]];
      request.begin_order(KPS_ORDER_PUSH, table->spec, KPS_MUST_EXIST);
      request.put(PushHead{generation, round, name.number, 0, weight});
      request.put_keys(table->spec, rows.keys, part);
      if (table->spec.min_count > 1) {
        uint32_t* seen = request.add<uint32_t>(part.size());
        for (uint32_t i : part) *seen++ = rows.seen[i];
      }
      float* to = request.add<float>(part.size() * rows.width);
      for (uint32_t i : part) {
        const float* row = rows.row(i);
        for (int j = 0; j < rows.width; ++j) *to++ = factor * row[j];
      }
      request.end_order();
    }
  }
  call.servers.call(requests, "a push of gradients");
}

// It does not wait: this worker's next request to each server comes after it.
void Client::commit(Call& call) {
  const size_t count = call.tables.size();
  const float* probes = call.operand<float>(count * KPS_LOOKUPS);
  const float* rates = call.operand<float>(count);
  const int64_t iteration = *call.operand<int32_t>(1);
  *call.result(1) = 0;
  // On JAX the update is computed in any case, and thrown away if its step was cancelled.
  if (!*call.operand<int32_t>(1)) return;
  Servers::Requests requests;
  for (Table* table : call.tables) {
    if (std::abs(probes[1] - probes[0] * mark_of(table->spec)) > 1e-5f * std::abs(probes[0])) {
      throw Failure(KPS_MISMATCH,
                    text("The layer '", table->spec.name,
                         "' has another table on some worker, which has built or loaded another "
                         "model.\n  Pass kps.callbacks.BroadcastGlobalVariablesCallback(0) to fit, "
                         "and load no weights during it. In a loop of your own, call "
                         "kps.broadcast_variables(model.variables) before the first step."));
    }
    kps_commit commit = table->pushed;
    commit.iteration = iteration;
    commit.rate = *rates++;
    commit.optimizer = call.word<int>();
    commit.factor = std::exchange(probes, probes + KPS_LOOKUPS)[0] / call.word<float>();
    const float clip = call.word<float>();
    commit.clip = clip > 0 ? clip : INFINITY;
    commit.first_accumulator = call.word<float>();
    double options[5];
    for (int i = 0; i < 5; ++i) commit.options[i] = options[i] = call.word<double>();
    if (commit.optimizer == KPS_ADAM) {
      const auto correction = [&](int i) { return 1 - std::pow(commit.options[i], iteration + 1); };
      commit.rate *= std::sqrt(correction(1)) / correction(0);
      for (int i : {0, 1}) commit.options[i] = 1 - options[i];
    }
    for (int task : table->homes.tasks) {
      requests[task].begin_order(KPS_ORDER_COMMIT, table->spec, KPS_MUST_EXIST);
      requests[task].put(commit);
      requests[task].end_order();
    }
    table->committed = commit;
    table->changed_in = call.servers.store().number;
    table->forget_rows();
  }
  try {
    for (auto& [task, asked] : call.servers.ask(requests, "an update of rows", false)) {
      commits_[task] = std::move(asked);
    }
  } catch (const Failure&) {
    // The step counts as made, like the rest of its update. The next generation completes it.
    if (!call.servers.node()) throw;
  }
}

void Client::write(Call& call) {
  Table& table = *call.tables[0];
  const std::vector<int64_t> keys = call.keys(table.spec);
  const size_t width = table.spec.width;
  const float* rows = call.operand<float>(keys.size() * width);
  open(call.servers, call.tables);
  Servers::Requests requests;
  const auto parts = table.divide(keys, 0, true);
  for (size_t home = 0; home < parts.size(); ++home) {
    Packer& request = requests[table.homes.tasks[home]];
    request.begin_order(KPS_ORDER_WRITE, table.spec, KPS_MUST_EXIST);
    request.put_keys(table.spec, keys, parts[home]);
    float* to = request.add<float>(parts[home].size() * width);
    for (uint32_t i : parts[home]) to = std::copy_n(rows + i * width, width, to);
    request.end_order();
  }
  table.changed_in = call.servers.store().number;
  table.forget_rows();
  call.servers.call(requests, "a write of rows");
  *call.result(1) = 0;
}

}  // namespace kps

#pragma once

#include <istream>
#include <mutex>

#include "tables/gradients.h"
#include "tables/homes.h"
#include "tables/servers.h"
#include "tables/snapshot.h"

namespace kps {

// A worker's side of all its tables. Each function does what kps_tables.h says of its namesake.
class Client {
 public:
  void define(const Servers& servers, int64_t handle, kps_table table, int file, bool changed);
  void forget(const Servers& servers, int64_t handle);
  int state(const Servers& servers, int64_t handle, kps_table& table, kps_commit& last);
  void run(const Servers& servers, std::istream& text, const kps_buffer* operands, int count,
           kps_buffer result);
  void settle(const Servers& servers);

 private:
  struct Table {
    kps_table spec;
    std::optional<Snapshot> file;
    uint64_t changed_in = 0;                 // The number of this task's store in that job.
    std::pair<uint64_t, uint32_t> homed_in;  // The same, and the generation.
    Homes homes;
    bool is_open = false;  // Whether all those homes have made it.
    KeyedRows cache;       // The rows that this call of the model has pulled.
    Gradients gradients;
    kps_commit pushed{}, committed{};

    // Most tables have one lookup in a step, whose keys then need to be hashed only once.
    struct {
      std::vector<int64_t> keys;
      std::vector<uint32_t> numbers;  // In the cache, of which they are the first `distinct`.
      size_t distinct = 0;
    } first;

    void forget_rows() {
      cache.clear(spec.width);
      first = {};
    }
    uint64_t flags() const { return changed_in ? KPS_MUST_EXIST : 0; }
    // The positions of the keys from `first` on, for each of `homes.tasks`.
    std::vector<std::vector<uint32_t>> divide(const std::vector<int64_t>& keys, size_t first,
                                              bool to_all_copies) const;
  };
  struct Call;

  Table& table_of(const Servers& servers, int64_t handle);
  void release(const Servers& servers, const Table& table);
  void open(const Servers& servers, const std::vector<Table*>& tables);
  void pull(const Servers& servers, const std::vector<Table*>& tables);

  void prefetch(Call& call);
  void look_up(Call& call);
  void keep(Call& call);
  void push(Call& call);
  void commit(Call& call);
  void write(Call& call);

  std::mutex mutex_;
  std::map<int64_t, Table> tables_;
  Servers::Asked commits_;  // The last that each server was sent.
};

}  // namespace kps

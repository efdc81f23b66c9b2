// A table's whole step, for the sanitizers. tests/tables checks the numbers against Keras.
#include <map>
#include <random>
#include <thread>

#include "job.h"
#include "kps_tables.h"

namespace {

using Keys = std::vector<int64_t>;
constexpr int kWidth = 5;

template <typename T>
kps_buffer of(std::vector<T>& values) {
  return {values.data(), values.size() * sizeof(T)};
}

Floats run(const std::string& text, std::vector<kps_buffer> operands, size_t size) {
  Floats result(size);
  kps_error error{};
  const int kind =
      kps_table_run(text.c_str(), operands.data(), operands.size(), of(result), 0, &error);
  CHECK_MESSAGE(kind == 0, std::string(error.message));
  return result;
}

// Its rows begin as ones.
class Table {
 public:
  Table(int handle, int64_t max_rows) : handle_(handle), one_(" 1 " + std::to_string(handle)) {
    const kps_table table{uint64_t(handle), 7, 0, max_rows, kWidth, 1, 2, KPS_UNIFORM, 1, 0, "t"};
    kps_error error;
    CHECK(kps_table_define(handle, &table, -1, 0, &error) == 0);
  }
  ~Table() { kps_table_forget(handle_); }

  Floats read(Keys keys) {
    Floats weight(KPS_LOOKUPS);
    run("prefetch" + one_ + " 8 0", {of(keys)}, 1);
    return run("lookup" + one_ + " 8 0", {of(keys), of(weight)}, keys.size() * kWidth);
  }

  // One step of SGD, which takes 1 from a row each time that its key is there.
  void descend(Keys keys, int32_t iteration) {
    Floats gradient(keys.size() * kWidth, 1), one{1};
    Floats receipt = run("keep" + one_ + " 8 0", {of(keys), of(gradient)}, KPS_LOOKUPS);
    Floats probe = run("push" + one_, {of(one), of(receipt)}, KPS_LOOKUPS);
    std::vector<int32_t> when{iteration}, yes{1};
    run("commit" + one_ + " 1 1 0 0 0 0 0 0 0", {of(probe), of(one), of(when), of(yes)}, 1);
  }

 private:
  const int handle_;
  const std::string one_;
};

Keys draw(std::mt19937_64& random, size_t count) {
  Keys keys(count);
  for (int64_t& key : keys) key = int64_t(random() % 30'000 * 0x9e3779b97f4a7c15);
  return keys;
}

template <typename T>
std::string bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string ask(int task, kps_order order, const std::string& payload = "") {
  order.bytes = payload.size();
  const std::string request = bytes_of(order) + payload;
  kps_exchange* exchange = kps_table_ask(task, request.data(), request.size());
  REQUIRE(kps_wait(exchange, kPatience) == KPS_DONE);
  uint64_t size = 0;
  const char* data = static_cast<const char*>(kps_gathered(exchange, &size));
  const std::string answer(data, data + size);
  kps_release(exchange);
  return answer;
}

}  // namespace

TEST_CASE("a table is trained on ps tasks while another thread trains a second one") {
  Job job({{0, 1, 2, 3}, {0, 1, 1, 1}, 1});
  kps_set_default(job.engines[0]);
  {
    Table trained(1, 0), bounded(2, 100);
    std::thread other([&] {
      std::mt19937_64 random(1);
      for (int step = 0; step < 20; ++step) bounded.descend(draw(random, 300), step);
      CHECK(bounded.read(draw(random, 1000)).size() == 1000 * kWidth);
    });
    std::mt19937_64 random(2);
    std::map<int64_t, int> uses;
    for (int step = 0; step < 8; ++step) {
      const Keys keys = draw(random, 1 + 3000 * step);
      Floats expected;
      for (int64_t key : keys) expected.insert(expected.end(), kWidth, 1 - uses[key]);
      CHECK(trained.read(keys) == expected);
      trained.descend(keys, step);
      for (int64_t key : keys) ++uses[key];
    }
    other.join();
    CHECK(kps_tables_settle() == 0);
  }
  job.finish();
  kps_set_default(nullptr);
}

TEST_CASE("a ps task fetches a bucket from another, in place of what it had") {
  const Layout layout{{0, 1, 2}, {0, 1, 1}, 1};
  Job first(layout), job(layout, false);
  job.succeed(first, {0, 1, 2});
  job.join();
  kps_set_default(job.engines[0]);
  const kps_table table{3, 7, 0, 5000, kWidth, 1, 1, KPS_UNIFORM, 1, 0, "t"};  // Of one bucket.
  const auto order = [&](int kind) { return kps_order{kind, 0, INT64_MIN, -1, 0, 0, table}; };
  const auto write = [&](int task, int64_t first_key, uint64_t count) {
    std::string rows = bytes_of(count);
    for (uint64_t i = 0; i < count; ++i) rows += bytes_of(first_key + i);
    for (float value : ramp(count * kWidth, 1)) rows += bytes_of(value);
    ask(task, order(KPS_ORDER_OPEN), bytes_of(int32_t{0}));
    ask(task, order(KPS_ORDER_WRITE), rows);
  };
  write(1, 0, 4000);
  write(2, 9000, 10);
  const std::string block = ask(1, order(KPS_ORDER_GET));
  const uint64_t before = bytes_sent(job.engines[0]);
  CHECK(ask(2, order(KPS_ORDER_FETCH), bytes_of(int32_t{1})) == block.substr(0, sizeof(kps_block)));
  CHECK(bytes_sent(job.engines[0]) - before < block.size() / 20);
  CHECK((ask(2, order(KPS_ORDER_GET)) == block));
  job.finish();
  kps_set_default(nullptr);
}

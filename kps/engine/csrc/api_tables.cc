// The C interface to tables.
#include <sstream>
#include <thread>

#include "handles.h"
#include "tables/client.h"

using kps::Servers;

struct kps_chore {
  kps::Chore chore;
  std::weak_ptr<kps::Node> node;
};

namespace {

kps::Client& client = *new kps::Client;  // Threads may use it while the process ends.
std::atomic<bool> has_failed_leniently{false};

Servers servers() { return Servers(kps::default_node()); }

// Returns whether the job has a failure for the caller to find.
bool fail_job(const kps::Failure& failure) try {
  const std::shared_ptr<kps::Node> node = kps::default_node();
  if (node && node->failure().kind == KPS_NO_ERROR) {
    node->abort(failure.kind, failure.message);
    node->await_state(KPS_CLOSED, node->plan().peer_timeout);
  }
  return node && node->failure().kind != KPS_NO_ERROR;
} catch (...) {
  return false;
}

}  // namespace

int32_t kps_table_run(const char* text, const kps_buffer* operands, int32_t count,
                      kps_buffer result, int32_t lenient, kps_error* error) try {
  std::istringstream words(text);
  client.run(servers(), words, operands, count, result);
  return KPS_NO_ERROR;
} catch (...) {
  const kps::Failure failure = kps::current_failure();
  if (!lenient || !fail_job(failure)) return kps::report(failure, error);
  has_failed_leniently = true;
  std::fill_n(static_cast<char*>(result.data), result.bytes, 0);
  return KPS_NO_ERROR;
}

int32_t kps_table_define(int64_t handle, const kps_table* table, int32_t file, int32_t changed,
                         kps_error* error) try {
  client.define(servers(), handle, *table, file, changed);
  return KPS_NO_ERROR;
} catch (...) {
  return kps::report(kps::current_failure(), error);
}

void kps_table_forget(int64_t handle) try { client.forget(servers(), handle); } catch (...) {
}

int32_t kps_table_state(int64_t handle, kps_table* table, kps_commit* last) try {
  return client.state(servers(), handle, *table, *last);
} catch (...) {
  return -1;
}

int32_t kps_table_homes(const kps_table* table, int32_t* tasks) try {
  const kps::Homes homes(servers().plan(), *table);
  for (const std::vector<int>& own : homes.of_bucket) {
    for (size_t i = 0; int(i) < table->replicas; ++i) {
      *tasks++ = i < own.size() ? homes.tasks[own[i]] : -2;
    }
  }
  return homes.of_bucket.size();
} catch (...) {
  return 0;
}

kps_exchange* kps_table_ask(int32_t task, const void* request, uint64_t bytes) try {
  auto handle = std::make_unique<kps_exchange>();
  try {
    const std::shared_ptr<kps::Node> node = kps::default_node();
    const kps::Bytes copy = kps::Bytes::copy_of({static_cast<const char*>(request), bytes});
    handle->exchange = Servers(node).ask(task, copy, "a request about a table", false);
  } catch (...) {
    handle->exchange = std::make_shared<kps::Exchange>();
    handle->exchange->finish(KPS_FAILED, kps::current_failure());
  }
  return handle.release();
} catch (...) {
  return nullptr;
}

int32_t kps_tables_settle(void) {
  try {
    client.settle(servers());
  } catch (...) {  // It is the job's failure, which the next exchange meets.
  }
  return has_failed_leniently.exchange(false);
}

kps_chore* kps_next_chore(double seconds) try {
  const std::shared_ptr<kps::Node> node = kps::default_node();
  if (!node) std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
  std::optional<kps::Chore> chore = node ? node->chores().take(seconds) : std::nullopt;
  return chore ? new kps_chore{std::move(*chore), node} : nullptr;
} catch (...) {
  return nullptr;
}

const char* kps_chore_text(const kps_chore* chore) { return chore->chore.text.c_str(); }

void kps_answer_chore(kps_chore* chore, const char* text) try {
  const std::unique_ptr<kps_chore> owned(chore);
  chore->chore.text = text;
  if (const auto node = chore->node.lock()) node->answer(std::move(chore->chore));
} catch (...) {
}

#include "status/board.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/json.h"

namespace kps {
namespace {

constexpr double kBusySeconds = 1.5;
constexpr off_t kMostStackBytes = 32 << 10;

std::atomic<int> dump_signal{0}, dump_fd{-1};

std::string dump() {
  if (!dump_signal || ftruncate(dump_fd, 0) != 0 || lseek(dump_fd, 0, SEEK_SET) != 0) return "";
  sigset_t just, before;
  sigemptyset(&just);
  sigaddset(&just, dump_signal);
  pthread_sigmask(SIG_UNBLOCK, &just, &before);
  raise(dump_signal);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  const off_t from = std::max<off_t>(lseek(dump_fd, 0, SEEK_CUR) - kMostStackBytes, 0);
  std::string stacks(kMostStackBytes, '\0');  // The main thread's comes last.
  stacks.resize(std::max<ssize_t>(pread(dump_fd, stacks.data(), stacks.size(), from), 0));
  return stacks;
}

}  // namespace

void Board::dump_stacks_on(int signal, int fd) {
  dump_fd = fd;
  dump_signal = signal;
}

void Board::note_stacks(std::string stacks) {
  std::lock_guard lock(mutex_);
  stacks_ = std::move(stacks);
  noted_ = running_time();
}

void Board::note_script(std::string_view script, int64_t started) {
  std::lock_guard lock(mutex_);
  script_ = text(R"({"path":)", in_quotes(std::string(script)), R"(,"started":)", started, "}");
}

std::string Board::script() const {
  std::lock_guard lock(mutex_);
  return script_;
}

bool Board::is_python_busy() const { return seconds_without_python() > kBusySeconds; }

double Board::seconds_without_python() const {
  std::lock_guard lock(mutex_);
  return noted_ ? running_time() - *noted_ : 0;
}

// The handler reads frames without the GIL, which is safe only while no Python code runs.
std::string Board::stacks() const {
  if (is_python_busy()) return dump();
  std::lock_guard lock(mutex_);
  return stacks_;
}

void Board::expect(uint8_t detail) {
  std::lock_guard lock(mutex_);
  asked_ = detail;
  answers_.clear();
}

void Board::post(Account account) {
  std::lock_guard lock(mutex_);
  if (account.detail == Account::kLast) {
    last_[account.task] = std::move(account.json);
  } else if (account.detail == asked_) {
    answers_[account.task] = std::move(account.json);
  }
}

std::string Board::accounts(bool last) const {
  std::lock_guard lock(mutex_);
  std::vector<std::string> all;
  for (const auto& entry : last ? last_ : answers_) all.push_back(entry.second);
  return listed(all);
}

}  // namespace kps

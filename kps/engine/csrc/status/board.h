#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "exchange/messages.h"

namespace kps {

// Where the engine's thread and Python leave each other what goes into accounts, and what has come.
class Board {
 public:
  // For the whole process: a signal whose handler writes Python's stacks to that file.
  static void dump_stacks_on(int signal, int fd);

  void note_script(std::string_view script, int64_t started);
  std::string script() const;  // As JSON.
  void note_stacks(std::string stacks);
  // Whether Python has left no note for a while, as when a native call holds the GIL.
  bool is_python_busy() const;
  double seconds_without_python() const;
  std::string stacks() const;

  void expect(uint8_t detail);
  void post(Account account);
  // A JSON list of the answers to the latest question, or of the tasks' last accounts.
  std::string accounts(bool last) const;

 private:
  mutable std::mutex mutex_;
  std::string stacks_, script_ = "null";
  std::optional<double> noted_;
  uint8_t asked_ = Account::kBrief;
  std::map<int, std::string> answers_, last_;
};

}  // namespace kps

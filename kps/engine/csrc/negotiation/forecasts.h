#pragma once

#include <map>
#include <optional>

#include "exchange/match.h"

namespace kps {

// What an offer must say, and only the negotiator's earlier verdicts can tell: how much the other
// workers give to a gather or, where a codec keeps residuals, the stream and the counts. All
// workers see the same verdicts, and so forecast alike. If one is wrong, the offers differ and
// nothing is summed.
class Forecasts {
 public:
  explicit Forecasts(const Plan& plan) : plan_(plan) {}

  void learn(const Announce& own, const Verdict& verdict);

  // Whether the workers are likely to offer it.
  bool covers(const Announce& own) const { return find(own); }
  // As `Offer::sizes`, unless this worker's own part does not fit the forecast.
  std::optional<std::vector<Size>> sizes(const Announce& own) const;
  uint64_t stream(const Announce& own) const { return find(own)->stream; }

 private:
  // Exchanges of one name, title, form and stream.
  struct Run {
    std::vector<Size> last;  // Empty if all were alike.
    int fits = 0, fits_needed = 1;
    uint64_t stream = 0;
  };

  const Run* find(const Announce& own) const;

  const Plan& plan_;
  std::map<std::string, Run> runs_;
};

}  // namespace kps

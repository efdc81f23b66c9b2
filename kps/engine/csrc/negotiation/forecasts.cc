#include "negotiation/forecasts.h"

#include <algorithm>

#include "base/failure.h"
#include "base/json.h"

namespace kps {
namespace {

constexpr size_t kMostKept = 4096;
constexpr int kMostFitsNeeded = 16;
// Every offer to every server carries the sizes, unless they are all alike.
constexpr size_t kMostNumbers = 512;

std::string run_of(const Announce& own) {
  const std::string form = own.tensors.empty() ? "" : own.tensors[0].form;
  return text(own.key.name, '\0', own.title, '\0', own.op, form, own.stream, listed(own.parties));
}

Size size_of(const Announce& own) { return {own.bytes, own.rows, own.splits, own.count}; }

bool is_even(const Size& size) {
  const std::vector<int32_t>& splits = size.splits;
  return std::adjacent_find(splits.begin(), splits.end(), std::not_equal_to()) == splits.end();
}

}  // namespace

void Forecasts::learn(const Announce& own, const Verdict& verdict) {
  const int members = plan_.count_of(own.among());
  const bool needs_one = own.has_own_size() || (own.codec.has_feedback() && own.bytes > 0);
  if (!needs_one || int(verdict.members.size()) < members) return;
  if (runs_.size() > kMostKept) runs_.clear();
  std::vector<Size> sizes;
  for (const Member& member : verdict.members) {
    sizes.push_back({member.bytes, member.rows, member.splits, member.count});
  }
  const bool are_alike =
      is_even(sizes[0]) && std::count(sizes.begin(), sizes.end(), sizes[0]) == members;
  if (are_alike) sizes.clear();
  Run& run = runs_[run_of(own)];
  const bool was_wrong = run.fits >= run.fits_needed && sizes != run.last;
  if (was_wrong) run.fits_needed = std::min(2 * run.fits_needed, kMostFitsNeeded);
  // The negotiator's answer to a small one takes one round trip too, and far fewer frames.
  const bool fits = verdict.ruling == kChunked && (are_alike || sizes == run.last) &&
                    sizes.size() * (2 + own.splits.size()) <= kMostNumbers;
  run.fits = fits ? (was_wrong ? 0 : std::min(run.fits, kMostFitsNeeded)) + 1 : 0;
  run.last = std::move(sizes);
  run.stream = verdict.stream;
}

const Forecasts::Run* Forecasts::find(const Announce& own) const {
  const auto run = runs_.find(run_of(own));
  return run != runs_.end() && run->second.fits >= run->second.fits_needed ? &run->second : nullptr;
}

std::optional<std::vector<Size>> Forecasts::sizes(const Announce& own) const {
  const Run* run = find(own);
  const Size size = size_of(own);
  if (run && run->last.empty() && own.bytes > 0 && is_even(size)) return std::vector{size};
  const int place = plan_.place_in(own.among(), plan_.self);
  if (run && !run->last.empty() && run->last.at(place) == size) return run->last;
  return {};
}

}  // namespace kps

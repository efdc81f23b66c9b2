#include "tables/gradients.h"

#include <cmath>

#include "base/failure.h"

namespace kps {
namespace {

// A gradient of zeros still counts as a use of its keys. This survives any loss scale.
constexpr float kLeastNorm = 0x1p-60f;
constexpr size_t kPlaces = KPS_LOOKUPS / 2;
constexpr float kEcho = 0x1p-10f;

float norm_of(const std::vector<float>& values) {
  constexpr size_t kLanes = 8;
  double sums[kLanes] = {};
  size_t i = 0;
  for (; i + kLanes <= values.size(); i += kLanes) {
    for (size_t j = 0; j < kLanes; ++j) sums[j] += double(values[i + j]) * values[i + j];
  }
  double sum = 0;
  for (; i < values.size(); ++i) sum += double(values[i]) * values[i];
  for (double lane : sums) sum += lane;
  return std::max(float(std::sqrt(sum)), kLeastNorm);
}

}  // namespace

void Gradients::keep(const std::vector<int64_t>& distinct, const std::vector<uint32_t>& numbers,
                     const float* rows, int width, float* receipt) {
  const size_t place = count_++ % kPlaces;
  if (place == kept_.size()) kept_.emplace_back();
  Kept& kept = kept_[place];
  kept.rows.clear(width);
  kept.rows.keys = distinct;
  kept.rows.add(numbers, nullptr, rows, 1);
  std::fill_n(receipt, KPS_LOOKUPS, 0);
  receipt[place] = kept.norm = norm_of(kept.rows.values);
  receipt[kPlaces + place] = kEcho * kept.norm;
}

std::pair<KeyedRows&, float> Gradients::redeem(const float* receipts, const kps_table& table) {
  const uint64_t count = std::exchange(count_, 0);
  kept_.resize(std::min<uint64_t>(count, kPlaces));
  std::vector<std::pair<KeyedRows*, float>> parts;
  for (size_t place = 0; place < kPlaces; ++place) {
    if (receipts[place] == 0) continue;
    if (place >= kept_.size()) {
      throw Failure(KPS_CONFIG,
                    text("The optimizer was given a gradient of the table '", table.name,
                         "' that no lookup since its last update has made.\n  Apply each gradient "
                         "once, as it is or scaled, and before taking the next step's."));
    }
    const float receipt = receipts[place], echo = receipts[kPlaces + place];
    if (std::isfinite(receipt) && std::abs(echo / kEcho - receipt) > 1e-3f * std::abs(receipt)) {
      throw Failure(KPS_CONFIG,
                    text("The gradient of the table '", table.name,
                         "' was changed value by value, but it only stands for the real one.\n  "
                         "Only add and scale it. To clip values, give the optimizer a clipvalue."));
    }
    parts.emplace_back(&kept_[place].rows, receipts[place] / kept_[place].norm);
  }
  // Otherwise those that were overwritten are from passes that no optimizer has followed.
  if (count > kPlaces && parts.size() == kPlaces) {
    throw Failure(KPS_CONFIG, text("One step has called the table '", table.name, "' over ",
                                   kPlaces, " times. Look up more keys with each call."));
  }
  if (parts.size() == 1) return {*parts[0].first, parts[0].second};
  sum_.clear(table.width);
  for (const auto& [part, factor] : parts) {
    sum_.add(sum_.numbers_of(part->keys), part->seen.data(), part->values.data(), factor);
  }
  return {sum_, 1};
}

}  // namespace kps

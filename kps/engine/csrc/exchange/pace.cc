#include "exchange/pace.h"

#include <algorithm>

namespace kps {
namespace {

constexpr double kFirstStripe = 256 << 10, kLeastStripe = 32 << 10;
constexpr double kQueueSeconds = 0.01;
// Much more overflows a queue that holds one round trip, as is usual for routers.
constexpr double kTripsAhead = 1.15;
constexpr double kBurstWindows = 2;  // For an exchange that is then over.
// Long enough to average over a traffic shaper's bursts, and over an exchange's own.
constexpr double kSampleSeconds = 0.05, kSampleTrips = 4;

uint64_t aligned(uint64_t chunk) {
  return std::clamp<uint64_t>(chunk / 64 * 64, 4 << 10, kMaxChunk);
}

bool stays_on_host(const Plan& plan, const Match& match, int server) {
  return match.hosts.size() == 1 && plan.same_host(server, match.members[0].rank);
}

}  // namespace

void Pace::record(uint64_t bytes, double seconds, double round_trip) {
  bytes_ += bytes;
  seconds_ += seconds;
  if (seconds_ < std::max(kSampleSeconds, kSampleTrips * round_trip)) return;
  // A busy peer also lowers a sample, and a smaller window would only make that worse.
  rate_ = std::max(bytes_ / seconds_, 0.99 * rate_);
  bytes_ = seconds_ = 0;
}

Window Pace::window(double round_trip) const {
  if (rate_ == 0) return {uint64_t(kFirstStripe)};
  const double ahead = rate_ * kTripsAhead * round_trip;
  const double stripe = std::max(rate_ * kQueueSeconds / kWindow, ahead / (kLongWindow - kWindow));
  return {uint64_t(std::max(kLeastStripe, stripe)), uint64_t(ahead)};
}

uint64_t chunk_size(const Plan& plan, const Match& match, int server) {
  if (match.sole_server >= 0) return kMaxChunk;
  if (stays_on_host(plan, match, server)) return 256 << 10;  // A window stays in the cache.
  const uint64_t size = match.shares->of(server) * match.window.stripe;
  if (!match.codec) return aligned(size);
  const uint64_t blocks = size / match.codec.encoded_size(kCodecBlockBytes);
  return std::clamp(blocks * kCodecBlockBytes, kCodecBlockBytes, kMaxChunk);
}

uint64_t unasked_chunk_size(const Match& match, int server, uint64_t done) {
  if (match.sole_server >= 0 || match.total <= kFirstStripe) return kMaxChunk;
  const uint64_t least = match.shares->of(server) * 2 * kLeastStripe;
  if (!match.codec) return aligned(std::max(least, done / 4));
  const uint64_t blocks =
      std::max(least / match.codec.encoded_size(kCodecBlockBytes), done / 4 / kCodecBlockBytes);
  return std::clamp(blocks * kCodecBlockBytes, kCodecBlockBytes, kMaxChunk);
}

// A server asks for more than the usual size only where it expects zeros.
uint64_t Load::weight_of(const Match& match, const Header& chunk) const {
  const uint64_t done = chunk.offset - match.share_of(plan_, server_).begin;
  const bool may_be_unasked = chunk.length == unasked_chunk_size(match, server_, done);
  const uint64_t most = may_be_unasked ? kMaxChunk : chunk_size(plan_, match, server_);
  return match.codec.encoded_size(std::min<uint64_t>(chunk.length, most));
}

void Load::add(const Match& match, const Header& chunk) {
  ++chunks_;
  bytes_ += weight_of(match, chunk);
}

void Load::pass_over(const Match& match, const Header& chunk) { bytes_ += weight_of(match, chunk); }

void Load::remove(const Match& match, const Header& chunk) {
  --chunks_;
  bytes_ -= weight_of(match, chunk);
}

// Grants would cost it a second round trip, and so hide the rate that could spare them.
bool Load::has_room_for_all(const Match& match) const {
  const uint64_t share = match.codec.encoded_size(match.share_of(plan_, server_).size());
  return bytes_ + share <= kBurstWindows * match.shares->of(server_) * match.window.ahead;
}

bool Load::fills_window(const Match& match) const {
  if (chunks_ == 0) return false;
  if (stays_on_host(plan_, match, server_)) return chunks_ >= kWindow;
  const uint64_t chunk = match.codec.encoded_size(chunk_size(plan_, match, server_));
  const uint64_t room = (kWindow - 1) * chunk + match.shares->of(server_) * match.window.ahead;
  return is_at_most() || bytes_ > room;
}

}  // namespace kps

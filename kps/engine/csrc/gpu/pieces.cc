#include "gpu/pieces.h"

#include <algorithm>

#include "gpu/cliques.h"
#include "kernels/reduce.h"

namespace kps {
namespace {

// One piece is on the network while the next is copied.
constexpr uint64_t kPieceBytes = 2 << 20;
// Between hosts, less than this is not worth two more launches and a round trip.
constexpr uint64_t kLeastNcclBytes = 256 << 10;
constexpr uint64_t kSliceAlignment = 64;
static_assert(kSliceAlignment * kMostInClique <= KPS_GPU_ROOM, "The last slice is padded.");

}  // namespace

bool is_one_plain_piece(const Plan& plan, const Announce& announce) {
  const uint64_t bytes = announce.bytes;
  const int hosts = plan.hosts_of(announce.key.group);
  const bool has_no_clique = hosts == plan.count_of(announce.key.group);
  return hosts > 1 && bytes > 0 && (has_no_clique ? bytes <= kPieceBytes : bytes < kLeastNcclBytes);
}

Pieces::Pieces(const Plan& plan, const Match& match, const Announce& announce,
               const std::set<int>& cliques) {
  const uint64_t bytes = announce.bytes;
  const bool one_host = match.hosts.size() == 1;
  const bool suits = reduces(match.op) && (one_host || bytes >= kLeastNcclBytes);
  std::map<int, uint64_t> slices;  // By host.
  std::set<uint64_t> cuts{bytes};
  for (const Match::Host& host : match.hosts) {
    const uint64_t size = plan.host_workers[host.number].size();
    if (!suits || bytes == 0 || !cliques.count(host.number) || host.ranks.size() < size) continue;
    // NCCL's mean multiplies by 1 / size in the tensor's own type, which has a bias in 16 bits.
    if (match.op == KPS_MEAN && is_half(announce.dtype) && (size & (size - 1))) continue;
    const uint64_t stride = size * kSliceAlignment;
    const uint64_t slice = slices[host.number] = (bytes + stride - 1) / stride * kSliceAlignment;
    for (uint64_t cut = slice; cut < bytes; cut += slice) cuts.insert(cut);
    if (host.number == plan.tasks[plan.self].host) slice_ = slice;
  }
  only_nccl_ = one_host && uses_nccl();
  if (only_nccl_) return;

  // Hosts may differ in their number of GPUs, so a piece ends where any host's slice does.
  for (uint64_t begin = 0, end; begin < bytes; begin = end) {
    end =
        match.op == KPS_ALLTOALL ? bytes : std::min(*cuts.upper_bound(begin), begin + kPieceBytes);
    Piece piece{{begin, end}, {}};
    for (const Match::Host& host : match.hosts) {
      if (const auto slice = slices.find(host.number); slice != slices.end()) {
        piece.parties.push_back(host.ranks[begin / slice->second]);
      } else {
        piece.parties.insert(piece.parties.end(), host.ranks.begin(), host.ranks.end());
      }
    }
    std::sort(piece.parties.begin(), piece.parties.end());
    if (std::count(piece.parties.begin(), piece.parties.end(), plan.self)) own_.push_back(piece);
  }
}

}  // namespace kps

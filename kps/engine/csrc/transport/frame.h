// What travels on a connection: a header, then `payload` bytes. See kps/engine/README.md.
#pragma once

#include <cstdint>

namespace kps {

constexpr uint32_t kMagic = 0x0053504b;  // "KPS\0"
constexpr uint8_t kWireVersion = 1;

constexpr uint64_t kMaxHello = 64;
constexpr uint64_t kMaxMessage = 16 << 20;
constexpr uint64_t kMaxChunk = 1 << 20;

enum class Type : uint8_t {
  // On any link.
  kHello,
  kProof,
  kHeartbeat,
  kBye,
  // Between a task and the negotiator.
  kAnnounce,
  kRetract,
  kDispute,
  kRecall,
  kProgress,
  kMatch,
  kLeave,
  kRelease,
  kWarning,
  kAbort,
  kNotice,
  kTrace,
  kSurvey,
  kAccount,
  kStall,
  kBusy,  // This worker is at work in a group, which rank 0 may hear nothing else of.
  // From a worker to a relay of its host,
  kOffer,
  kWithdraw,
  // and from there to a server.
  kHostOffer,
  kHostWithdraw,
  // Between a server and a host's relay.
  kGrant,
  kPush,
  kResult,
  // Between a relay and the other workers on its host. The data lies in shared memory.
  kFetch,
  kFilled,
  kDeliver,
  kTaken,
  kCopy,  // A small result, as the payload.
  // Between a worker and a task that holds tables. `length` is that of the whole message.
  kAsk,
  kAnswer,
  // Between the ends of a link whose payloads go by RDMA.
  kAccess,
  kParcel,
  kCollected,
};

inline bool is_of_flow(Type type) { return Type::kOffer <= type && type <= Type::kCopy; }

struct Header {
  uint32_t magic = kMagic;
  uint8_t version = kWireVersion;
  Type type = Type::kHeartbeat;
  uint8_t packed = 0;  // Whether the chunk's zeros are left out, or were on its way here.
  uint8_t lane = 0;    // Which of the connections to the peer carries this chunk.
  uint32_t generation = 0;
  float age = 0;  // Of a result: for how many seconds its server had known of the match.
  // A chunk is `length` bytes at `offset` of the exchange whose id is `exchange`.
  uint64_t exchange = 0;
  uint64_t offset = 0;
  uint32_t length = 0;
  uint32_t slot = 0;  // Where it lies in the relay's shared memory.
  uint64_t payload = 0;

  Header as(Type other) const {
    Header copy = *this;
    copy.type = other;
    return copy;
  }
};
static_assert(sizeof(Header) == 48, "The header has no padding.");

}  // namespace kps

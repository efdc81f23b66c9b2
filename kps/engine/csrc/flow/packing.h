#pragma once

#include <optional>

#include "exchange/match.h"
#include "kernels/zeros.h"
#include "transport/transport.h"

namespace kps {

// For a chunk that is about to cross the network: its packed form, if that saves a third.
inline std::optional<Bytes> packed_form(const Match& match, const Bytes& chunk,
                                        Transport& transport) {
  if (match.codec || !is_mostly_zero(chunk)) return {};
  return pack(chunk, transport.block(chunk.size() * 2 / 3));
}

}  // namespace kps

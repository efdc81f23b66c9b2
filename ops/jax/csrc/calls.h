// A start copies its operands into memory in which the engine then works, and its wait copies the
// results out. A buffer of bytes passes from one to the other. On the host it holds a handle. On a
// GPU it is that memory, and its address is the handle: to read it, the host would have to wait.
// XLA may move a result when a computation ends, so one that is waited for in the next computation
// works in an operand, which the caller keeps.
#pragma once

#include <cstring>

#include "shim.h"
#include "xla/ffi/api/ffi.h"

namespace kps_ops::jax {

namespace ffi = xla::ffi;
using Room = ffi::Buffer<ffi::U8>;
using Done = ffi::Buffer<ffi::PRED>;

struct Started {
  std::shared_ptr<char> copy;  // On the host.
  ExchangePtr exchange;
};

template <typename Binding>
auto bind_start(Binding binding) {
  return std::move(binding)
      .template Arg<ffi::Token>()
      .RemainingArgs()
      .template Attr<std::string_view>("spec")
      .template Ret<ffi::Token>()
      .template Ret<Room>();
}

template <typename Binding>
auto bind_wait(Binding binding) {
  return std::move(binding)
      .template Arg<ffi::Token>()
      .template Arg<Room>()
      .RemainingArgs()  // They only give it a place in XLA's schedule.
      .template Ret<ffi::Token>()
      .template Ret<Done>()
      .RemainingRets();
}

inline auto bind_exchange() {
  return ffi::Ffi::Bind()
      .Arg<ffi::Token>()
      .RemainingArgs()
      .Attr<std::string_view>("spec")
      .Ret<ffi::Token>()
      .Ret<Done>()
      .RemainingRets();
}

inline auto bind_tables() {
  return ffi::Ffi::Bind()
      .Arg<ffi::Token>()
      .RemainingArgs()
      .Attr<std::string_view>("text")
      .Ret<ffi::Token>()
      .Ret<ffi::AnyBuffer>();
}

template <typename Call>
ffi::Error reporting(Call call) try {
  call();
  return ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return {ffi::ErrorCode::kResourceExhausted, kOutOfMemory};
} catch (const std::exception& error) {
  return {ffi::ErrorCode::kAborted, error.what()};
}

inline std::vector<kps_tensor> describe(const Spec& spec, const ffi::RemainingArgs& operands) {
  std::vector<kps_tensor> described;
  for (size_t i = 0; i < spec.tensors.size(); ++i) {
    const ffi::AnyBuffer operand = *operands.get<ffi::AnyBuffer>(i);
    const std::vector<int64_t>& shape = spec.tensors[i].shape;
    described.push_back(spec.describe(i, operand.untyped_data(), nullptr, operand.size_bytes(),
                                      shape.data(), shape.size()));
  }
  return described;
}

inline const void* count_in(const Spec& spec, const ffi::RemainingArgs& operands) {
  if (!spec.weighted) return nullptr;
  return operands.get<ffi::AnyBuffer>(spec.tensors.size())->untyped_data();
}

inline int64_t put(std::unique_ptr<Started> started, int64_t handle = 0) {
  if (!started->exchange) throw std::bad_alloc();
  return Handles<Started>::put(std::move(started), handle);
}

inline std::unique_ptr<Started> take(int64_t handle) {
  auto started = Handles<Started>::take(handle);
  if (!started) throw std::runtime_error(kNotStarted);
  return started;
}

// Steps repeat their sizes, and fresh memory would cost a page fault for each 4 KiB.
inline std::shared_ptr<char> reused(uint64_t bytes) {
  static std::mutex& mutex = *new std::mutex;
  static auto& spare = *new std::unordered_multimap<uint64_t, std::unique_ptr<char[]>>;
  std::unique_lock lock(mutex);
  auto found = spare.extract(bytes);
  if (!found && spare.size() > 256) spare.clear();
  lock.unlock();
  const auto give_back = [bytes](char* block) {
    std::lock_guard again(mutex);
    spare.emplace(bytes, block);
  };
  return {found ? found.mapped().release() : new char[bytes], give_back};
}

inline ffi::Error start_on_host(ffi::Token, ffi::RemainingArgs operands, std::string_view text,
                                ffi::Result<ffi::Token>, ffi::Result<Room> room) {
  return reporting([&] {
    const Spec spec{std::string(text)};
    std::vector<kps_tensor> described = describe(spec, operands);
    uint64_t total = 0;
    for (const kps_tensor& tensor : described) total += tensor.bytes;
    auto started = std::make_unique<Started>();
    started->copy = reused(total);
    char* place = started->copy.get();
    for (kps_tensor& tensor : described) {
      if (tensor.bytes) std::memcpy(place, tensor.input, tensor.bytes);
      tensor.input = tensor.output = place;
      place += tensor.bytes;
    }
    started->exchange.reset(spec.start(described, count_in(spec, operands)));
    const int64_t handle = put(std::move(started));
    std::memcpy(room->untyped_data(), &handle, sizeof handle);
  });
}

inline ffi::Error wait_on_host(ffi::Token, Room room, ffi::RemainingArgs, ffi::Result<ffi::Token>,
                               ffi::Result<Done> done, ffi::RemainingRets results) {
  return reporting([&] {
    int64_t handle;
    std::memcpy(&handle, room.untyped_data(), sizeof handle);
    const auto started = take(handle);
    *done->typed_data() = await(started->exchange.get()) == KPS_DONE;
    const char* place = started->copy.get();
    for (size_t i = 0; i < results.size(); ++i) {
      const ffi::AnyBuffer result = **results.get<ffi::AnyBuffer>(i);
      if (result.size_bytes()) std::memcpy(result.untyped_data(), place, result.size_bytes());
      place += result.size_bytes();
    }
  });
}

// A start and its wait in one call, which needs no copies.
inline ffi::Error exchange_on_host(ffi::Token, ffi::RemainingArgs operands, std::string_view text,
                                   ffi::Result<ffi::Token>, ffi::Result<Done> done,
                                   ffi::RemainingRets results) {
  return reporting([&] {
    const Spec spec{std::string(text)};
    std::vector<kps_tensor> described = describe(spec, operands);
    for (size_t i = 0; i < described.size(); ++i) {
      described[i].output = (*results.get<ffi::AnyBuffer>(i))->untyped_data();
    }
    const ExchangePtr exchange(spec.start(described, count_in(spec, operands)));
    if (!exchange) throw std::bad_alloc();
    if ((*done->typed_data() = await(exchange.get()) == KPS_DONE) || !spec.spans.empty()) return;
    for (const kps_tensor& tensor : described) {
      if (tensor.bytes) std::memcpy(tensor.output, tensor.input, tensor.bytes);
    }
  });
}

inline ffi::Error tables_on_host(ffi::Token, ffi::RemainingArgs operands, std::string_view text,
                                 ffi::Result<ffi::Token>, ffi::Result<ffi::AnyBuffer> result) {
  return reporting([&] {
    std::vector<kps_buffer> given;
    for (size_t i = 0; i < operands.size(); ++i) {
      const ffi::AnyBuffer operand = *operands.get<ffi::AnyBuffer>(i);
      given.push_back({operand.untyped_data(), operand.size_bytes()});
    }
    run_on_tables(std::string(text), given, {result->untyped_data(), result->size_bytes()});
  });
}

inline ffi::Error start_on_gpu(void* stream, ffi::Token, ffi::RemainingArgs operands,
                               std::string_view text, ffi::Result<ffi::Token>,
                               ffi::Result<Room> room) {
  return reporting([&] {
    const Spec spec{std::string(text)};
    const std::vector<kps_tensor> described = describe(spec, operands);
    const kps_request request = spec.request(described);
    auto started = std::make_unique<Started>();
    void* const buffer = spec.has_room
                             ? operands.get<ffi::AnyBuffer>(described.size())->untyped_data()
                             : room->untyped_data();
    started->exchange.reset(kps_gpu_start(nullptr, &request, buffer, stream, spec.rehearsal));
    put(std::move(started), reinterpret_cast<int64_t>(buffer));
  });
}

inline ffi::Error wait_on_gpu(void* stream, ffi::Token, Room room, ffi::RemainingArgs,
                              ffi::Result<ffi::Token>, ffi::Result<Done> done,
                              ffi::RemainingRets results) {
  return reporting([&] {
    const auto started = take(reinterpret_cast<int64_t>(room.untyped_data()));
    await(started->exchange.get());
    std::vector<void*> outputs;
    for (size_t i = 0; i < results.size(); ++i) {
      outputs.push_back((*results.get<ffi::AnyBuffer>(i))->untyped_data());
    }
    kps_error error;
    if (kps_gpu_collect(started->exchange.get(), outputs.data(), done->untyped_data(), stream,
                        &error)) {
      throw std::runtime_error(text_of(error));
    }
  });
}

}  // namespace kps_ops::jax

#pragma once

#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "base/failure.h"
#include "base/memory.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "The wire format is little-endian.");

namespace kps {

// A message lists its fields once, in `template <class Io> void fields(Io& io) { io(a, b); }`,
// and Writer and Reader both walk that list.
class Writer {
 public:
  Writer() { out_.reserve(240); }
  template <typename... Fields>
  void operator()(Fields&... fields) {
    (put(fields), ...);
  }
  const std::string& written() const { return out_; }

 private:
  template <typename T>
  void put(T& value) {
    if constexpr (std::is_arithmetic_v<T>) {
      out_.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else {
      value.fields(*this);
    }
  }
  void put(std::string& value) {
    uint32_t size = value.size();
    put(size);
    if (size > out_.capacity()) out_.reserve(out_.size() + size + 64);  // For the fields after it.
    out_ += value;
  }
  template <typename T>
  void put(std::vector<T>& values) {
    uint32_t size = values.size();
    put(size);
    for (T& value : values) put(value);
  }

  std::string out_;
};

class Reader {
 public:
  explicit Reader(std::string_view in) : in_(in) {}
  template <typename... Fields>
  void operator()(Fields&... fields) {
    (get(fields), ...);
  }

 private:
  std::string_view take(size_t size) {
    if (size > in_.size()) throw Failure(KPS_INTERNAL, "A kps message was cut short.");
    const std::string_view taken = in_.substr(0, size);
    in_.remove_prefix(size);
    return taken;
  }
  template <typename T>
  void get(T& value) {
    if constexpr (std::is_arithmetic_v<T>) {
      std::memcpy(&value, take(sizeof value).data(), sizeof value);
    } else {
      value.fields(*this);
    }
  }
  void get(std::string& value) {
    uint32_t size;
    get(size);
    value = take(size);
  }
  // Grows as it reads, so a false count cannot reserve more than the message holds.
  template <typename T>
  void get(std::vector<T>& values) {
    uint32_t size;
    get(size);
    while (size--) get(values.emplace_back());
  }

  std::string_view in_;
};

template <typename Message>
Bytes encode(const Message& message) {
  Writer writer;
  writer(const_cast<Message&>(message));
  return Bytes::copy_of(writer.written());
}

template <typename Message>
Message decode(const Bytes& bytes) {
  Message message;
  Reader reader(bytes.view());
  reader(message);
  return message;
}

}  // namespace kps

// Packs values into the byte strings that ranks send each other. All ranks run the same version of
// instep (the set-up checks), so nothing here is a stored format.
#pragma once

#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "base/errors.h"

namespace instep {

// A struct travels by listing its members: `auto fields(auto& io) { io(a, b, c); }`.
class Writer {
 public:
  template <typename... T>
  void operator()(const T&... values) {
    (put(values), ...);
  }
  std::string take() { return std::move(bytes_); }

 private:
  template <typename T>
  void put(const T& value) {
    if constexpr (std::is_trivially_copyable_v<T>) {
      bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else if constexpr (requires { value.size(); }) {
      put(value.size());
      for (const auto& element : value) put(element);
    } else {
      const_cast<T&>(value).fields(*this);
    }
  }

  std::string bytes_;
};

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  template <typename... T>
  void operator()(T&... values) {
    (get(values), ...);
  }

 private:
  template <typename T>
  void get(T& value) {
    if constexpr (std::is_trivially_copyable_v<T>) {
      expect(sizeof value);
      std::memcpy(&value, rest_.data(), sizeof value);
      rest_.remove_prefix(sizeof value);
    } else if constexpr (requires { value.size(); }) {
      size_t size = 0;
      get(size);
      expect(size);
      value.resize(size);
      for (auto& element : value) get(element);
    } else {
      value.fields(*this);
    }
  }

  void expect(size_t bytes) const {
    if (bytes > rest_.size()) throw Error("a message from another rank is cut short.");
  }

  std::string_view rest_;
};

template <typename T>
std::string encode(const T& value) {
  Writer writer;
  writer(value);
  return writer.take();
}

template <typename T>
T decode(std::string_view bytes) {
  T value{};
  Reader reader(bytes);
  reader(value);
  return value;
}

}  // namespace instep

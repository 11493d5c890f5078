#pragma once

#include <stdexcept>

namespace instep {

// The base of every error that instep raises. Each has a Python class of the same name.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Marks an exception that all ranks throw at the same point of an exchange, so that their
// communicator stays usable.
struct Recoverable {
  virtual ~Recoverable() = default;
};
template <typename Base>
struct Agreed : Base, Recoverable {
  using Base::Base;
};

// Ranks do not hold the same model.
struct MismatchError : Agreed<Error> {
  using Agreed::Agreed;
};

// Ranks are alive but no longer doing the same thing.
struct DesyncError : Error {
  using Error::Error;
};

// A rank died, or did not arrive before the deadline.
struct PeerLostError : Error {
  using Error::Error;
};

}  // namespace instep

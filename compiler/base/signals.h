// Lets temporary files be removed before a signal ends the process.
#pragma once

#include <stdexcept>

namespace attnc::compiler {

class Interrupted : public std::runtime_error {
 public:
  Interrupted() : std::runtime_error("interrupted") {}
};

/// While an object of this class exists, SIGINT, SIGTERM, SIGHUP and SIGPIPE are only noted. The
/// last object to be destroyed raises the noted signal again, with its former handler. An ignored
/// signal stays ignored.
class DeferredSignals {
 public:
  DeferredSignals();
  ~DeferredSignals();
  DeferredSignals(const DeferredSignals&) = delete;
  DeferredSignals& operator=(const DeferredSignals&) = delete;

  /// Whether a signal has been noted. Code that waits for long must then throw Interrupted.
  static bool pending();

  /// A forked child calls this, because it never destroys the objects that it inherited.
  static void forget_inherited();
};

}  // namespace attnc::compiler

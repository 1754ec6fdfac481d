// Runs Python's signal handlers during a long call, so that Ctrl-C ends it.
#pragma once

#include <attnc/attnc.h>

namespace attnc::python {

/// Stops a call when a handler raises an exception.
attnc_interrupt interrupt_on_signal();

/// Makes that exception Python's current one.
void restore_interruption();

}  // namespace attnc::python

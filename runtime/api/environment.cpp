// The C functions that report on the runtime itself.
#include <attnc/attnc.h>

#include "runtime/base/error.h"
#include "runtime/threads/cores.h"

const char* attnc_version() { return ATTNC_VERSION_TEXT; }

const char* attnc_last_error() { return attnc::runtime::last_failure(); }

int32_t attnc_default_threads() { return attnc::runtime::available_cores(); }

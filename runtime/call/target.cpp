#include "runtime/call/target.h"

#include "runtime/base/error.h"
#include "runtime/base/structs.h"

namespace attnc::runtime {

bool names_cuda(const char* target) {
  const std::string_view name = target ? target : "";
  return name == "cuda" || name.starts_with("sm_");
}

bool wants_cuda(const attnc_options* options) {
  return names_cuda(checked_options(options).target);
}

void refuse_cuda(const attnc_options* options, std::string_view what) {
  if (wants_cuda(options)) unsupported("{} is not offered on CUDA; use a CPU target", what);
}

void refuse_stream(const void* stream) {
  require(!stream, "stream is set, but the target is a CPU; set the options' target to \"cuda\"");
}

}  // namespace attnc::runtime

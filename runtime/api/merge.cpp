// The C entry point that merges results over separate keys.
#include <attnc/attnc.h>

#include "runtime/base/error.h"
#include "runtime/base/structs.h"
#include "runtime/call/target.h"
#include "runtime/cpu/forward/merge.h"
#include "runtime/cuda/merge.h"

using namespace attnc::runtime;  // NOLINT(google-build-using-namespace)

attnc_status attnc_merge(const attnc_merge_args* args, const attnc_options* options) {
  return guarded([&] {
    const attnc_merge_args given = checked_struct(args, "args");
    if (wants_cuda(options)) {
      cuda::merge(cuda::Device(checked_options(options)), given);
      return;
    }
    refuse_stream(given.stream);
    merge(Backend(options), given);
  });
}

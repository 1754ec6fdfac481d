// The C entry points that return the softmax weights and their statistics.
#include <attnc/attnc.h>

#include "runtime/base/error.h"
#include "runtime/base/structs.h"
#include "runtime/call/target.h"
#include "runtime/cpu/inspect/statistics.h"
#include "runtime/cpu/inspect/weights.h"

using namespace attnc::runtime;  // NOLINT(google-build-using-namespace)

attnc_status attnc_attention_weights(const attnc_attention_args* args,
                                     const attnc_weights_args* selection,
                                     const attnc_options* options) {
  return guarded([&] {
    refuse_cuda(options, "attnc_attention_weights");
    attention_weights(Backend(options),
                      Problem(checked_struct(args, "args"), Problem::Wants::weights),
                      checked_struct(selection, "selection"));
  });
}

attnc_status attnc_attention_statistics(const attnc_attention_args* args,
                                        const attnc_statistics_args* statistics,
                                        const attnc_options* options) {
  return guarded([&] {
    refuse_cuda(options, "attnc_attention_statistics");
    const Backend backend(options);
    const Problem problem(checked_struct(args, "args"), Problem::Wants::weights);
    const attnc_statistics_args wanted = checked_struct(statistics, "statistics");
    const Selection selection = checked_selection(backend, problem);
    require(problem.args.dropout == 0,
            "dropout is set, but statistics are of the weights without it");
    check_statistics(wanted, problem.args.q);
    StatisticsPlan(selection, backend.executor, problem).run(problem, wanted);
  });
}

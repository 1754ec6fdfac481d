// Which values of a block may go unread. Indices are as in dsl/algorithm/attention.h.
//
// Each row has a *budget*, which the weights that it leaves out must not exceed in sum. A value is
// read once for all the rows, so a key is ranked by the row that needs it most. Keys whose ranks
// sum to at most 1 then fit every row's budget.
#pragma once

#include "dsl/algorithm/attention.h"

namespace attnc::dsl {

struct Omission {
  Omission(const Expr& rows, const Expr& keys);

  Var j{"j"}, n{"n"};
  Func weights = placeholder("weights", 2);                ///< (j, i)
  Func inverse_budget = placeholder("inverse_budget", 1);  ///< (i)
  Func limit = placeholder("limit", 1);                    ///< (n): a rank to try

  Reduction most;     ///< (j), over the rows
  Func rank{"rank"};  ///< (j): the largest share of a row's budget that the key's weight is
  Reduction below;    ///< (n), over the keys
  Func cost{"cost"};  ///< (n): the sum of the ranks below a limit
};

}  // namespace attnc::dsl

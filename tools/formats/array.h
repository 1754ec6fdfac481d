// The tools keep their arrays as the reader of models does.
#pragma once

#include "runtime/model/files/array.h"

namespace attnc::tools {

using model::Array;
using model::byte_count;
using model::FormatError;
using model::kInt32;
using model::narrow;
using model::size_of;

}  // namespace attnc::tools

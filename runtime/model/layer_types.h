// How the layers of one model differ, in each family's way of saying so.
#pragma once

#include <cstdint>
#include <string_view>

#include "runtime/model/config.h"

namespace attnc::model {

/// An `other` layer has a convolution or a recurrence in place of softmax attention.
enum class LayerType : uint8_t { full, sliding, other };

LayerType type_of_layer(const Config& config, int64_t layer);
/// How many keys a sliding layer's query sees, up to its own. It is 0 if no window is in use.
int64_t window_size(const Config& config);
bool rotates(const Config& config, int64_t layer);

/// From this layer on, each attends to the keys and values of the last earlier one of its type.
int64_t first_borrower(const Config& config);
bool is_lender(const Config& config, int64_t layer);

/// The setting must be a list that reaches the layer.
const Json& entry_for_layer(const Config& config, std::string_view key, int64_t layer);

}  // namespace attnc::model

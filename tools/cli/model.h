// What the command takes from a model's folder.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tools/formats/shape.h"

namespace attnc::tools {

/// The distinct shapes that the model's layers run for a prompt of `tokens`, and for a token after.
std::vector<Shape> shapes_of_model(const std::string& folder, int64_t tokens);

}  // namespace attnc::tools

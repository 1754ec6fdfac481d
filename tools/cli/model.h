// What the command takes from a model's folder.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "runtime/model/model.h"
#include "tools/formats/shape.h"

namespace attnc::tools {

/// No output can then replace one of its files.
std::unique_ptr<model::Model> open_model(const std::string& folder);

/// The distinct shapes that the model's layers run for a prompt of `tokens`, and for a token after.
std::vector<Shape> shapes_of_model(const std::string& folder, int64_t tokens);

}  // namespace attnc::tools

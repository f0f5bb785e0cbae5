// A variant with its run-time arguments, and its text, which is that of Python's `Choice`.
#pragma once

#include "core/kernel.hpp"

namespace cudakern::c {

struct Choice {
  std::string variant;
  Arguments arguments;

  /// "name split=4 swap=1"
  std::string text() const;
};

/// A whole's choice and then its parts', with semicolons between. Throws std::invalid_argument.
std::vector<Choice> parse_choices(const std::string& text);

}  // namespace cudakern::c

// Selects a variant without measuring: the one that the caller names, or the cost model's.
#pragma once

#include "c/choice.hpp"
#include "core/plan.hpp"

namespace cudakern::c {

struct Query {
  std::string family;
  Problem problem;
  Device device;
};

/// The core's rank(), which is never empty here: this throws Refusal with the variants' reasons.
std::vector<Candidate> ranking(const Query& query);

struct Selection {
  Query query;
  Choice choice;
  std::vector<Selection> parts;  // in the order in which the plan delegates them
  Plan plan;

  /// Its own choice, and then the choices() of each part.
  std::vector<Choice> choices() const;
  std::string text() const;
};

/// Plans `choices`, of which there is at least one. A bare name stands for the variant's first
/// arguments, and a part with no choice gets the default. Throws Refusal if one does not fit.
Selection select(const Query& query, const std::vector<Choice>& choices);

/// Plans the first candidate of the query's ranking that fits.
Selection select_default(const Query& query, const std::vector<Candidate>& ranked);

}  // namespace cudakern::c

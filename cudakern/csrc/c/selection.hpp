// Chooses without measuring. The cost models are Python's, so here a variant's kind must do.
#pragma once

#include "c/choice.hpp"
#include "core/plan.hpp"

namespace cudakern::c {

struct Query {
  std::string family;
  Problem problem;
  Device device;
};

struct Candidate {
  Choice choice;
  bool is_catch_all;  // it takes every type and GPU, and may be far slower than the rest
};

/// All that the variants offer, the likeliest first: each one's first set of arguments comes before
/// any one's second. Throws Refusal, with the variants' reasons, if there is nothing.
std::vector<Candidate> rank(const Query& query);

struct Selection {
  /// The whole's, then those of its parts, in the order in which it hands them over.
  std::vector<Choice> choices;
  std::vector<Query> parts;
  Plan plan;

  std::string text() const;
};

/// Plans `choices`. A bare name stands for the variant's first arguments, and a choice that is left
/// out for the first candidate. Throws Refusal if one does not fit.
Selection select(const Query& query, const std::vector<Choice>& choices = {});

}  // namespace cudakern::c

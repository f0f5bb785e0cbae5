#include "c/selection.hpp"

#include <algorithm>
#include <tuple>

#include "c/status.hpp"

namespace cudakern::c {
namespace {

enum class Kind { special, native, portable, catch_all };

Kind kind_of(const Variant& variant) {
  if (variant.architecture != "portable") return Kind::native;
  if (std::count(variant.dtypes.begin(), variant.dtypes.end(), "float64")) return Kind::catch_all;
  // A tile under the tensor cores' 16 rows was written for one sort of problem, as for depthwise.
  return variant.tile.at(0) < 16 ? Kind::special : Kind::portable;
}

/// Variants that give the same reason are counted, not listed.
std::string refusals(const std::map<std::string, Offer>& offers) {
  std::map<std::string, std::vector<std::string>> by_reason;
  for (const auto& [name, offer] : offers) by_reason[offer.refusal].push_back(name);
  std::string text;
  for (const auto& [reason, names] : by_reason) {
    text += "\n  " + names[0] + " " + reason;
    if (names.size() > 1) text += " (and " + std::to_string(names.size() - 1) + " more like it)";
  }
  return text;
}

const Variant& built_variant(const std::string& name, const std::string& family) {
  for (const Variant& variant : variants()) {
    if (variant.name == name && variant.op == family && variant.kernel) return variant;
  }
  throw Refusal(name + " is not among the " + family +
                " variants of this build, which cudakern_variant_at() lists");
}

Selection plan_choices(const Query& query, Choice whole, const std::vector<Choice>& given) {
  const Variant& variant = built_variant(whole.variant, query.family);
  std::vector<Choice> choices(1);
  std::vector<Query> parts;
  auto delegate = [&](const std::string& family, const Problem& problem) {
    parts.push_back({family, problem, query.device});
    std::vector<Choice> named;
    if (parts.size() < given.size()) named = {given[parts.size()]};
    Selection part = select(parts.back(), named);
    choices.push_back(part.choices[0]);
    return part.plan;
  };
  try {
    if (whole.arguments.empty()) {
      whole.arguments = variant.kernel().candidates(query.problem, query.device).at(0);
    }
    Plan plan(whole.variant, query.problem, query.device, whole.arguments, delegate);
    if (given.size() > choices.size()) {
      throw Refusal("hands over " + std::to_string(parts.size()) + " parts here, not " +
                    std::to_string(given.size() - 1));
    }
    choices[0] = whole;
    return {choices, parts, plan};
  } catch (const Refusal& refusal) {
    throw Refusal(whole.variant + ": " + refusal.what());
  }
}

}  // namespace

std::vector<Candidate> rank(const Query& query) {
  std::map<std::string, Offer> offers = survey(query.family, query.problem, query.device);
  // Within a kind the table lists the most general first; of catch-alls, the larger tile is faster.
  std::multimap<std::tuple<size_t, Kind, int>, Candidate> ranked;
  for (const Variant& variant : variants()) {
    auto offer = offers.find(variant.name);
    if (offer == offers.end()) continue;
    Kind kind = kind_of(variant);
    bool is_catch_all = kind == Kind::catch_all;
    size_t turn = 0;
    for (const Arguments& arguments : offer->second.candidates) {
      ranked.insert({{turn++, kind, is_catch_all ? -variant.tile.at(0) : 0},
                     {{variant.name, arguments}, is_catch_all}});
    }
  }
  if (ranked.empty()) throw Refusal("no variant accepts this problem:" + refusals(offers));
  std::vector<Candidate> candidates;
  for (auto& [place, candidate] : ranked) candidates.push_back(std::move(candidate));
  return candidates;
}

std::string Selection::text() const {
  std::string text;
  for (const Choice& choice : choices) text += (text.empty() ? "" : "; ") + choice.text();
  return text;
}

Selection select(const Query& query, const std::vector<Choice>& choices) {
  if (!choices.empty()) return plan_choices(query, choices[0], choices);
  std::vector<Candidate> candidates = rank(query);
  for (size_t i = 0; i + 1 < candidates.size(); ++i) {
    try {
      return plan_choices(query, candidates[i].choice, {});
    } catch (const Refusal&) {  // some limits show only in planning
    }
  }
  return plan_choices(query, candidates.back().choice, {});
}

}  // namespace cudakern::c

// Plans a choice together with the parts that it delegates to other families.
#include "c/selection.hpp"

#include "c/status.hpp"

namespace cudakern::c {
namespace {

/// Variants that give the same reason are counted, not listed.
std::string summary(const std::map<std::string, std::string>& reasons) {
  std::map<std::string, std::vector<std::string>> by_reason;
  for (const auto& [name, reason] : reasons) by_reason[reason].push_back(name);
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

/// Plans given[next] and then its parts, and moves `next` past the choices that they take.
Selection select_next(const Query& query, const std::vector<Choice>& given, size_t& next) {
  Choice choice = given.at(next++);
  const Variant& variant = built_variant(choice.variant, query.family);
  std::vector<Selection> parts;
  auto delegate = [&](const std::string& family, const Problem& problem) {
    Query asked{family, problem, query.device};
    parts.push_back(next < given.size() ? select_next(asked, given, next)
                                        : select_default(asked, ranking(asked)));
    return parts.back().plan;
  };
  try {
    if (choice.arguments.empty()) {
      choice.arguments = variant.kernel().candidates(query.problem, query.device).at(0);
    }
    Plan plan(choice.variant, query.problem, query.device, choice.arguments, delegate);
    return {query, choice, std::move(parts), plan};
  } catch (const Refusal& refusal) {
    throw Refusal(choice.variant + ": " + refusal.what());
  }
}

}  // namespace

Selection select(const Query& query, const std::vector<Choice>& given) {
  size_t taken = 0;
  Selection selection = select_next(query, given, taken);
  if (taken == given.size()) return selection;
  throw Refusal(given[0].variant + ": hands over " + std::to_string(taken - 1) +
                " parts here, not " + std::to_string(given.size() - 1));
}

std::vector<Candidate> ranking(const Query& query) {
  std::vector<Candidate> ranked = rank(query.family, query.problem, query.device);
  if (!ranked.empty()) return ranked;
  throw Refusal("no variant accepts this problem:" +
                summary(refusals(query.family, query.problem, query.device)));
}

std::vector<Choice> Selection::choices() const {
  std::vector<Choice> all{choice};
  for (const Selection& part : parts) {
    for (const Choice& each : part.choices()) all.push_back(each);
  }
  return all;
}

std::string Selection::text() const {
  std::string text;
  for (const Choice& each : choices()) text += (text.empty() ? "" : "; ") + each.text();
  return text;
}

Selection select_default(const Query& query, const std::vector<Candidate>& ranked) {
  for (size_t i = 0; i + 1 < ranked.size(); ++i) {
    try {
      return select(query, {Choice::of(ranked[i])});
    } catch (const Refusal&) {  // some limits show only in planning
    }
  }
  return select(query, {Choice::of(ranked.back())});
}

}  // namespace cudakern::c

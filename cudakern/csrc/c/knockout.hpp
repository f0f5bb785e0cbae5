// Finds the fastest of a field within a budget of time. It knows no GPU, so tests can script it.
#pragma once

#include <algorithm>
#include <functional>
#include <limits>
#include <vector>

namespace cudakern::c {

struct Track {
  /// Runs an entrant a number of times, and gives its seconds a launch.
  std::function<double(size_t entrant, int launches)> lap;
  std::function<double()> seconds_left;
};

/// Gives the winner's index. Entrants get a first lap in order while time is left, and those that
/// are close to the best then take turns. Entrant 0 always runs; one that `may_be_slow` runs only
/// if even a dreadful time would fit.
inline size_t knockout(const std::vector<bool>& may_be_slow, const Track& track) {
  constexpr double kLapSeconds = 200e-6;  // long enough to drown the events' own cost
  constexpr double kDreadful = 500;       // times the best
  constexpr int kMostLaunches = 12, kRounds = 7;

  struct Entrant {
    size_t index;
    std::vector<double> laps;  // sorted

    double typical() const { return laps[(laps.size() - 1) / 2]; }
  };
  auto launches = [&](double seconds) {
    return int(std::clamp(kLapSeconds / seconds, 1.0, double(kMostLaunches)));
  };

  std::vector<Entrant> field;
  double best = std::numeric_limits<double>::infinity(), for_rounds = track.seconds_left() / 4;
  for (size_t i = 0; i < may_be_slow.size(); ++i) {
    if (i && track.seconds_left() - for_rounds < best * (may_be_slow[i] ? kDreadful : 2)) continue;
    double seconds = track.lap(i, 1);  // this also loads the kernel, so it may be far too long
    int again = int(std::clamp<double>(track.seconds_left() / seconds, 0, launches(best)));
    if (again) seconds = std::min(seconds, track.lap(i, again));
    field.push_back({i, {seconds}});
    best = std::min(best, seconds);
  }

  for (int round = 1;; ++round) {
    std::stable_sort(field.begin(), field.end(),
                     [](const Entrant& a, const Entrant& b) { return a.typical() < b.typical(); });
    best = field[0].typical();
    while (field.back().typical() > best * (1.03 + 0.2 / round)) field.pop_back();
    int count = launches(best);
    // Those whose lap no longer fits drop out, so that the rest are compared on equal terms.
    size_t timed = 0;
    for (; field.size() > 1 && round <= kRounds && timed < field.size(); ++timed) {
      auto& [index, laps] = field[timed];
      if (track.seconds_left() < count * field[timed].typical()) break;
      double seconds = track.lap(index, count);
      if (round == 1) laps.clear();  // the first laps had other lengths
      laps.insert(std::upper_bound(laps.begin(), laps.end(), seconds), seconds);
    }
    if (timed < 2) return field[0].index;
    field.resize(timed);
  }
}

}  // namespace cudakern::c

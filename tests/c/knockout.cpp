// The race's rules, on scripted times and a clock that only laps advance.
#include "c/knockout.hpp"

#include <cstdio>

namespace {

struct Outcome {
  size_t winner;
  double spent = 0;
  std::vector<int> laps;
};

/// Each entrant's first lap takes `loading` longer.
Outcome race(std::vector<double> times, double budget, double loading = 0,
             bool last_is_slow = false) {
  Outcome outcome{0, 0, std::vector<int>(times.size())};
  std::vector<bool> may_be_slow(times.size());
  may_be_slow.back() = last_is_slow;
  auto lap = [&](size_t entrant, int launches) {
    double seconds = times[entrant] * launches + (outcome.laps[entrant]++ ? 0 : loading);
    outcome.spent += seconds;
    return seconds / launches;
  };
  outcome.winner =
      cudakern::c::knockout(may_be_slow, {lap, [&] { return budget - outcome.spent; }});
  return outcome;
}

int failures;
#define EXPECT(condition) \
  if (!(condition)) std::printf("line %d: expected %s\n", __LINE__, #condition), ++failures

}  // namespace

int main() {
  Outcome close = race({20e-6, 10.2e-6, 10e-6, 50e-6}, 0.1, 3e-3);
  EXPECT(close.winner == 2);
  EXPECT(close.laps[1] > 4 && close.laps[3] == 2);

  std::vector<double> many(1000, 1e-3);
  many[7] = 0.9e-3;
  Outcome crowded = race(many, 0.1);
  EXPECT(crowded.winner == 7 && crowded.spent <= 0.1 && crowded.laps.back() == 0);

  Outcome hurried = race({2, 1, 1}, 0.1);
  EXPECT(hurried.winner == 0 && hurried.spent == 2);

  EXPECT(race({1e-3, 0.4}, 0.1, 0, true).laps[1] == 0);
  EXPECT(race({5e-6, 3e-6}, 0.1, 0, true).winner == 1);
  return failures != 0;
}

// Simulated annealing over schedules.
//
// The energy is time plus a price on the bytes over the budget. The price rises while the schedule
// is over and falls while it fits, so the search keeps crossing the budget's edge, trading a dear
// repeat for a cheaper one each time. Only +, * and / touch floats, so every platform agrees.
#pragma once

#include <cmath>
#include <memory>

#include "moves.h"

struct Goal {
  i64 budget;
  i64 steps, seed, most_runs;
  i64 descend;  // If set, `budget` is only a bound, and the target drops each time it is met.
};

class Annealer {
 public:
  Annealer(const Problem& problem, const Ids& order, Goal goal)
      : problem(problem), goal(goal), random{std::uint64_t(goal.seed)}, target(goal.budget), best(order) {
    state = std::make_unique<State>(problem, order);
    best_peak = state->memory.peak();
    best_time = state->time;
    fair_price = double(best_time + 1) / double(best_peak + 1);
    price = fair_price * FIRST_PRICE;
    retarget();
  }

  Ids run() {
    i64 epoch = std::max<i64>(goal.steps / EPOCHS, 1), relabel = 20 * i64(problem.ops.size()) + 2000;
    for (i64 step = 1; step <= goal.steps; step++) {
      heat = HOTTEST * (1 - double(step) / double(goal.steps));
      Move move = propose();
      // Layers repeat, so a move that helped is tried on the next layer's twin.
      while (attempt(move) && (move.run = twin_of(move.run)) != NONE) step++;
      if (step % epoch == 0) reprice();
      if (step % relabel == 0 || state->runs.crowded) state = std::make_unique<State>(problem, state->runs.order());
      if (goal.descend && best_peak <= goal.budget) break;
    }
    drop_spare_repeats();
    gather_reductions();
    return best;
  }

 private:
  // Prices are multiples of the step's own time per byte of peak, so they suit a problem of any size.
  // At PRICE_STEP, the price can cross its whole range in about 200 of the EPOCHS.
  static constexpr double HOTTEST = 0.35, FIRST_PRICE = 0.05, HIGHEST_PRICE = 30, LOWEST_PRICE = 1e-4;
  static constexpr double PRICE_STEP = 1.06, AREA_WEIGHT = 1.0 / 16;
  static constexpr int EPOCHS = 3000;

  const Problem& problem;
  Goal goal;
  Random random;
  std::unique_ptr<State> state;
  i64 target, best_peak, best_time;
  Ids best;
  double fair_price, price, heat = 0, excess = 0;

  double measure_excess() const {
    i64 over = state->memory.peak() - target;
    if (over <= 0) return 0;
    // The area shows progress on one of several equal peaks, which their maximum hides.
    // The constant keeps a miss by a few bytes from looking free.
    return double(over) + AREA_WEIGHT * double(state->memory.area_over(target)) + double(target) / 1000;
  }

  void retarget() {
    if (goal.descend) target = std::max(goal.budget, best_peak - std::max<i64>(best_peak / 25, 1));
    excess = measure_excess();
  }

  void reprice() {
    price = excess > 0 ? price * PRICE_STEP : price / PRICE_STEP;
    price = std::min(std::max(price, fair_price * LOWEST_PRICE), fair_price * HIGHEST_PRICE);
  }

  int any_run() {
    for (;;) {
      int run = random.below(state->runs.pool.size());
      if (state->runs[run].alive) return run;
    }
  }

  int run_near(int run) {
    const Runs& runs = state->runs;
    bool forward = random.percent(60);
    for (int steps = random.below(size_t(2) << random.below(5)); steps > 0; steps--) {
      int next = forward ? runs[run].next : runs[run].prev;
      if (next != NONE) run = next;
    }
    return run;
  }

  Move move_at(Move::Type type, int run) {
    return {type, run, random.below(problem.ops[state->runs[run].op].reads.size()), random.bits()};
  }

  // Whether the buffer that the move names is held, unused, while `hot` runs.
  bool spans(Move move, int hot) const {
    const Runs& runs = state->runs;
    const Ids& reads = problem.ops[runs[move.run].op].reads;
    return !reads.empty() && runs.label(move.run) > runs.label(hot) &&
           runs.label(state->previous_use(reads[move.read], runs.label(move.run))) <= runs.label(hot);
  }

  Move propose() {
    int roll = random.below(100);
    if (excess > 0 && roll < 65) {
      int hot = state->memory.run_over(target, random.bits());
      if (roll < 15) return move_at(roll < 8 ? Move::SINK : Move::HOIST, run_near(hot));
      bool local = random.percent(30);
      Move move;
      for (int tries = 0; tries < 24; tries++)
        if (spans(move = move_at(roll < 55 ? Move::REPEAT : Move::HOIST, local ? run_near(hot) : any_run()), hot)) break;
      return move;
    }
    roll = random.below(100);
    if (roll >= 60) return move_at(roll < 75 ? Move::REPEAT : roll < 90 ? Move::HOIST : Move::SINK, any_run());
    int run = any_run();
    for (int tries = 0; tries < 8 && state->runs.of_op[state->runs[run].op][0] == run; tries++) run = any_run();
    return move_at(Move::DROP, run);
  }

  int twin_of(int run) const {
    const Runs& runs = state->runs;
    int twin = problem.ops[runs[run].op].twin;
    if (twin == NONE || runs.of_op[twin].empty()) return NONE;
    return runs.of_op[twin][std::min<size_t>(runs.rank(runs[run].op, runs.label(run)), runs.of_op[twin].size() - 1)];
  }

  // Roughly -ln(u) for a uniform u, without the platform's logarithm.
  double exponential() {
    int exponent;
    double mantissa = std::frexp(double((random.bits() >> 11) + 1) / 9007199254740992.0, &exponent);
    return -0.693 * (exponent - 2 + 2 * mantissa);
  }

  // Op times span orders of magnitude, so a move may go uphill in proportion to its own.
  double uphill_allowance() {
    i64 largest = 0;
    for (Runs::Edit edit : state->runs.journal)
      largest = std::max(largest, problem.ops[state->runs[edit.run].op].time);
    return heat * exponential() * double(largest);
  }

  // Makes the move if it is good enough. True if it lowered the energy.
  bool attempt(Move move) {
    bool fits = Mover(*state, move).apply() && state->review() && state->runs.count <= goal.most_runs;
    double slower = double(state->reviewed_time - state->time), allowance = uphill_allowance();
    // A move that gains nothing only scatters ops, unless the search is looking for a way down.
    if (!fits || (excess == 0 && slower == 0) || slower - price * excess > allowance) return state->reject(), false;
    state->measure();
    double new_excess = measure_excess(), change = slower + price * (new_excess - excess);
    if (change > allowance) return state->reject(), false;
    state->accept();
    excess = new_excess;
    remember();
    return change < 0;
  }

  void remember() {
    i64 peak = state->memory.peak(), over = std::max(peak, goal.budget), best_over = std::max(best_peak, goal.budget);
    if (over > best_over || (over == best_over && state->time >= best_time)) return;
    best = state->runs.order();
    best_peak = peak;
    best_time = state->time;
    if (excess == 0) retarget();
  }

  void accept_if_no_worse() {
    bool no_slower = state->review() && state->reviewed_time <= state->time;
    if (no_slower) state->measure();
    no_slower && state->memory.peak() <= std::max(best_peak, goal.budget) ? state->accept() : state->reject();
  }

  void drop_spare_repeats() {
    state = std::make_unique<State>(problem, best);
    Runs& runs = state->runs;
    for (int run = runs.end; run > 0; run--)
      if (runs[run].alive && runs.of_op[runs[run].op][0] != run) {
        runs.erase(run);
        accept_if_no_worse();
      }
    best = runs.order();
  }

  // Ops such as weight gradients drift wherever memory allows. Back beside their inputs, they find
  // those in the cache.
  void gather_reductions() {
    state = std::make_unique<State>(problem, best);
    Runs& runs = state->runs;
    for (int run = 1; run < int(best.size()); run++) {
      int op = best[run], ready = 0;
      i64 bytes_read = 0;
      if (!runs[run].alive || runs[run].op != op || problem.is_marker(op)) continue;
      for (int buffer : problem.ops[op].reads) {
        int source = runs.last_before(problem.buffers[buffer].producer, runs.label(run));
        if (runs.label(source) > runs.label(ready)) ready = source;
        bytes_read += problem.buffers[buffer].size;
      }
      if (runs.in_backward(run) != runs.in_backward(ready) || !state->is_reduction(op, bytes_read)) continue;
      // Not into the middle of a kernel.
      while (runs[ready].next != run && problem.ops[runs[runs[ready].next].op].loop) ready = runs[ready].next;
      int anchor = runs[ready].next;
      if (anchor == run || bytes_read == 0) continue;
      runs.erase(run);
      runs.insert(op, anchor) == NONE ? state->reject() : accept_if_no_worse();
    }
    best = runs.order();
  }
};

// The edits that the search proposes: repeat an op, drop a repeat, or move an op.
#pragma once

#include "state.h"

// SplitMix64. The standard library's distributions differ between platforms, and plans must not.
struct Random {
  std::uint64_t state;

  std::uint64_t bits() {
    std::uint64_t z = state += 0x9e3779b97f4a7c15;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
    z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
    return z ^ (z >> 31);
  }
  int below(size_t bound) { return int((bits() >> 32) * bound >> 32); }
  bool percent(int chance) { return below(100) < chance; }
  int among(const Ids& ids) { return ids.empty() ? NONE : ids[below(ids.size())]; }
};

// The seed makes every further choice, so the same move can be tried on another layer.
struct Move {
  enum Type { REPEAT, DROP, HOIST, SINK } type;
  int run, read;  // `read` indexes the op's reads.
  std::uint64_t seed;
};

class Mover {
 public:
  Mover(State& state, Move move)
      : state(state), runs(state.runs), problem(state.problem), move(move), random{move.seed} {
    static constexpr int DEPTHS[] = {0, 50, 85, 100};
    depth = DEPTHS[random.below(4)];
    merges = random.percent(30);
  }

  // Edits the runs. False if the move does not apply here.
  bool apply() {
    int op = runs[move.run].op;
    const Ids& reads = problem.ops[op].reads;
    int buffer = move.read < int(reads.size()) ? reads[move.read] : NONE;
    if (move.type == Move::REPEAT) return buffer != NONE && repeat(buffer);
    if (problem.is_marker(op)) return false;
    if (move.type == Move::DROP) return drop(buffer);
    return move.type == Move::HOIST ? hoist(buffer) : sink();
  }

 private:
  static constexpr int GROUP_LIMIT = 64;  // Ops in one move, which bounds the time to try it.
  State& state;
  Runs& runs;
  const Problem& problem;
  Move move;
  Random random;
  int depth;    // The chance, in percent, of also repeating an input that is no longer held.
  bool merges;  // Whether a new run replaces the next run of the same op.
  int group = 0;

  int walk(int run, int steps) const {
    for (; steps < 0 && runs[run].prev > 0; steps++) run = runs[run].prev;
    for (; steps > 0 && runs[run].next != NONE; steps--) run = runs[run].next;
    return run;
  }
  int distance() { return 1 + random.below(size_t(2) << random.below(5)); }
  bool is_repeatable(int buffer) const { return !problem.ops[problem.buffers[buffer].producer].once; }

  // Runs `op` just before `anchor`, with some of the ops that feed it.
  bool bring(int op, int anchor, i64 worth) {
    if (++group > GROUP_LIMIT) return false;
    for (int buffer : problem.ops[op].reads) {
      const Buffer& info = problem.buffers[buffer];
      if (!is_repeatable(buffer)) continue;
      int latest = runs.last_before(info.producer, runs.label(anchor));
      if (latest != NONE && is_new(latest)) continue;
      bool missing = latest == NONE || (!info.savable && runs.in_backward(anchor) && !runs.in_backward(latest));
      bool held = state.next_reader(buffer, runs.label(anchor)) != NONE;
      int chance = held || info.size * 8 < worth ? depth / 10 : depth;
      if ((missing || random.percent(chance)) && !bring(info.producer, anchor, worth)) return false;
    }
    int later = runs.first_after(op, runs.label(anchor) - 1);
    if (merges && later != NONE && later != anchor) runs.erase(later);
    return runs.insert(op, anchor) != NONE;
  }

  bool is_new(int run) const {
    for (Runs::Edit edit : runs.journal)
      if (edit.run == run) return true;
    return false;
  }

  bool repeat_before(int buffer, int anchor) {
    return is_repeatable(buffer) && bring(problem.buffers[buffer].producer, anchor, problem.buffers[buffer].size);
  }

  bool repeat(int buffer) {
    int anchor = random.percent(25) ? walk(move.run, -distance()) : move.run;
    if (!repeat_before(buffer, anchor)) return false;
    if (random.percent(85)) return true;
    // Keep an input for longer instead: the checkpoint moves one op back.
    int input = random.among(problem.ops[problem.buffers[buffer].producer].reads);
    int again = input == NONE ? NONE : runs.first_after(problem.buffers[input].producer, runs.label(anchor));
    if (again != NONE) runs.erase(again);
    return true;
  }

  bool drop(int input) {
    if (runs.rank(runs[move.run].op, runs.label(move.run)) == 0) return false;
    int reader = input == NONE ? NONE : state.next_reader(input, runs.label(move.run) + 1);
    runs.erase(move.run);
    // Repeat an input instead: the checkpoint moves one op on.
    return reader == NONE || random.percent(70) || repeat_before(input, reader);
  }

  bool hoist(int input) {
    int anchor = walk(move.run, -distance());
    if (input != NONE && random.percent(60)) anchor = runs[state.previous_use(input, runs.label(move.run))].next;
    return anchor != move.run && pull(move.run, anchor);
  }

  // Moves a run up to just before `anchor`, with the runs in between that it depends on.
  bool pull(int run, int& anchor) {
    int op = runs[run].op;
    if (++group > GROUP_LIMIT / 4 || problem.is_marker(op)) return false;
    for (int buffer : problem.ops[op].reads) {
      int source = runs.last_before(problem.buffers[buffer].producer, runs.label(run));
      if (source != NONE && runs.label(source) >= runs.label(anchor) && !pull(source, anchor)) return false;
    }
    if (run == anchor) return anchor = runs[run].next, true;
    runs.erase(run);
    return runs.insert(op, anchor) != NONE;
  }

  bool sink() {
    int op = runs[move.run].op, anchor = runs.end;
    for (int buffer : problem.ops[op].writes) {
      int reader = state.next_reader(buffer, runs.label(move.run) + 1);
      if (reader != NONE && runs.label(reader) < runs.label(anchor)) anchor = reader;
    }
    int near = walk(move.run, 1 + distance());
    if (runs.label(near) < runs.label(anchor) && random.percent(50)) anchor = near;
    if (anchor == runs[move.run].next) return false;
    runs.erase(move.run);
    merges = false;
    return bring(op, anchor, 0);
  }
};

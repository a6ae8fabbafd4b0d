// A schedule as a linked list of runs, with edits that can be undone.
//
// Each run has a label, and labels rise along the list, so comparing two places is one step.
// A label's high bits name a bucket of neighbouring runs: a leaf of the memory tree.
#pragma once

#include <algorithm>

#include "problem.h"

constexpr int NONE = -1;

struct Run {
  int op = NONE, prev = NONE, next = NONE;
  i64 label = 0;
  bool alive = false;
  i64 born = 0, freed = 0;  // Bytes, kept by Memory.
  int overwritable = 0;
};

class Runs {
 public:
  struct Edit {
    int run;
    bool inserted;
  };

  std::vector<Run> pool;
  std::vector<Ids> of_op;  // In the order they run.
  Ids bucket_head;
  std::vector<Edit> journal;
  int count, boundary, end;
  bool crowded = false;  // Some place has no free label left.

  Runs(const Problem& problem, const Ids& order)
      : pool(order.size()),
        of_op(problem.ops.size()),
        bucket_head((order.size() + BUCKET_RUNS - 1) / BUCKET_RUNS),
        count(int(order.size())),
        end(count - 1) {
    for (int id = 0; id < count; id++) {
      i64 bucket = id / BUCKET_RUNS, within = id % BUCKET_RUNS;
      Run& run = pool[id];
      run.op = order[id];
      run.prev = id - 1;
      run.next = id == end ? NONE : id + 1;
      run.label = (bucket << BUCKET_SHIFT) + (within + 1) * ((i64(1) << BUCKET_SHIFT) / (BUCKET_RUNS + 1));
      run.alive = true;
      of_op[run.op].push_back(id);
      if (within == 0) bucket_head[bucket] = id;
    }
    boundary = of_op[problem.boundary][0];
  }

  const Run& operator[](int run) const { return pool[run]; }
  i64 label(int run) const { return pool[run].label; }
  int bucket(int run) const { return int(label(run) >> BUCKET_SHIFT); }
  bool in_backward(int run) const { return label(run) > label(boundary); }

  // How many runs of `op` come before `place`.
  int rank(int op, i64 place) const {
    const Ids& ids = of_op[op];
    int found = 0;
    while (found < int(ids.size()) && label(ids[found]) < place) found++;
    return found;
  }
  int last_before(int op, i64 place) const {
    int found = rank(op, place);
    return found ? of_op[op][found - 1] : NONE;
  }
  int first_after(int op, i64 place) const {
    int found = rank(op, place + 1);
    return found < int(of_op[op].size()) ? of_op[op][found] : NONE;
  }

  // Returns the new run, or NONE if it cannot go there.
  int insert(int op, int anchor) {
    int prev = pool[anchor].prev;
    if (prev == NONE) return NONE;
    i64 low = std::max(label(prev), i64(bucket(anchor)) << BUCKET_SHIFT);
    // Chains are inserted first op first, so most of the gap is left for what follows.
    i64 step = (label(anchor) - low) / 8;
    if (step == 0) return crowded = true, NONE;
    if (spare.empty()) {
      spare.push_back(int(pool.size()));
      pool.emplace_back();
    }
    int run = spare.back();
    spare.pop_back();
    pool[run] = Run{op, prev, anchor, low + step};
    link(run);
    journal.push_back({run, true});
    return run;
  }

  void erase(int run) {
    unlink(run);
    journal.push_back({run, false});
  }

  void commit() {
    for (Edit edit : journal)
      if (!edit.inserted) spare.push_back(edit.run);
    journal.clear();
  }

  void undo() {
    for (; !journal.empty(); journal.pop_back()) {
      Edit edit = journal.back();
      if (edit.inserted) {
        unlink(edit.run);
        spare.push_back(edit.run);
      } else {
        link(edit.run);
      }
    }
  }

  Ids order() const {
    Ids ops;
    ops.reserve(count);
    for (int run = 0; run != NONE; run = pool[run].next) ops.push_back(pool[run].op);
    return ops;
  }

 private:
  // A label's high bits are its bucket. The low ones leave room to insert runs without relabelling.
  static constexpr int BUCKET_RUNS = 6, BUCKET_SHIFT = 42;
  Ids spare;

  void link(int id) {
    Run& run = pool[id];
    pool[run.prev].next = pool[run.next].prev = id;
    run.alive = true;
    Ids& ids = of_op[run.op];
    ids.insert(ids.begin() + rank(run.op, run.label), id);
    if (bucket(run.prev) != bucket(id)) bucket_head[bucket(id)] = id;
    count++;
  }

  void unlink(int id) {
    Run& run = pool[id];
    pool[run.prev].next = run.next;
    pool[run.next].prev = run.prev;
    run.alive = false;
    Ids& ids = of_op[run.op];
    ids.erase(std::find(ids.begin(), ids.end(), id));
    if (bucket_head[bucket(id)] == id) bucket_head[bucket(id)] = bucket(run.next) == bucket(id) ? run.next : NONE;
    count--;
  }
};

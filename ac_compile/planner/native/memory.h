// The bytes held at every run, in a segment tree, so that an edit costs the log of the length.
#pragma once

#include "runs.h"

// One result of one buffer, from the run that writes it to the run after which it is freed.
struct Life {
  int birth, death;
  bool overwritten;

  bool operator==(Life other) const {
    return birth == other.birth && death == other.death && overwritten == other.overwritten;
  }
};

class Memory {
 public:
  Memory(const Problem& problem, Runs& runs) : problem(problem), runs(runs) {
    while (leaves < int(runs.bucket_head.size())) leaves *= 2;
    tree.resize(2 * leaves);
    stale.resize(2 * leaves);
  }

  void mark(int run) { mark_node(leaves + runs.bucket(run), pending); }

  void add(i64 size, Life life, int sign) {
    runs.pool[life.birth].born += sign * size;
    runs.pool[life.death].freed += sign * size;
    runs.pool[life.death].overwritable += sign * life.overwritten;
    mark(life.birth);
    mark(life.death);
  }

  // Brings the tree up to date with the marked runs, a level at a time.
  void settle() {
    for (; !pending.empty(); pending.swap(parents), parents.clear())
      for (int node : pending) {
        stale[node] = false;
        tree[node] = node >= leaves ? leaf(node - leaves) : join(tree[2 * node], tree[2 * node + 1]);
        if (node > 1) mark_node(node / 2, parents);
      }
  }

  i64 peak() const { return tree[1].high; }

  // Bytes above the budget, summed over all runs.
  i64 area_over(i64 budget, int node = 1) const {
    const Span& span = tree[node];
    if (span.count == 0 || span.high <= budget) return 0;
    if (span.low >= budget) return span.total - span.count * budget;
    if (node < leaves) return area_over(budget, 2 * node) + area_over(budget - tree[2 * node].net, 2 * node + 1);
    i64 area = 0;
    each_height(node - leaves, [&](int, i64 height) { area += std::max(height - budget, i64(0)); });
    return area;
  }

  // A run above the budget; `bits` chooses among them. There must be one.
  int run_over(i64 budget, std::uint64_t bits) const {
    int node = 1;
    for (; node < leaves; bits >>= 1) {
      const Span &left = tree[2 * node], &right = tree[2 * node + 1];
      bool go_right = left.high <= budget || (left.net + right.high > budget && (bits & 1));
      if (go_right) budget -= left.net;
      node = 2 * node + go_right;
    }
    int found = NONE;
    each_height(node - leaves, [&](int run, i64 height) {
      if (height > budget && (found == NONE || ((bits >>= 1) & 1))) found = run;
    });
    return found;
  }

  // What a run needs above the bytes held before it.
  i64 rise(const Run& run) const {
    const Op& op = problem.ops[run.op];
    return run.born + op.scratch - (run.overwritable ? problem.buffers[op.writes[0]].size : 0);
  }

 private:
  static constexpr i64 FAR = i64(1) << 60;
  // Heights are relative to the bytes held when the span begins.
  struct Span {
    i64 net = 0, high = -FAR, low = FAR, total = 0, count = 0;
  };

  const Problem& problem;
  Runs& runs;
  int leaves = 1;
  std::vector<Span> tree;
  std::vector<char> stale;
  Ids pending, parents;

  void mark_node(int node, Ids& level) {
    if (!stale[node]) level.push_back(node);
    stale[node] = true;
  }

  template <class Visit>
  i64 each_height(int bucket, Visit visit) const {
    i64 held = 0;
    for (int run = runs.bucket_head[bucket]; run != NONE && runs.bucket(run) == bucket; run = runs[run].next) {
      visit(run, held + rise(runs[run]));
      held += runs[run].born - runs[run].freed;
    }
    return held;
  }

  Span leaf(int bucket) const {
    Span span;
    span.net = each_height(bucket, [&span](int, i64 height) {
      span.high = std::max(span.high, height);
      span.low = std::min(span.low, height);
      span.total += height;
      span.count++;
    });
    return span;
  }

  static Span join(const Span& a, const Span& b) {
    return {a.net + b.net, std::max(a.high, a.net + b.high), std::min(a.low, a.net + b.low),
            a.total + b.total + b.count * a.net, a.count + b.count};
  }
};

// A schedule with its time and memory, kept current as runs are inserted and erased.
//
// An edit goes: change `runs`, `review` (is it legal, and how long does it take?), `measure`
// (its memory), then `accept`; `reject` may follow any of these.
#pragma once

#include "memory.h"

class State {
 public:
  struct Usage {
    std::vector<Life> lives;
    i64 fused_time = 0;  // Traffic that fusion saves.
  };

  const Problem& problem;
  Runs runs;
  Memory memory;
  std::vector<Usage> usage;
  i64 time = 0, reviewed_time = 0;
  bool legal = true;

  State(const Problem& problem, const Ids& order)
      : problem(problem),
        runs(problem, order),
        memory(problem, runs),
        usage(problem.buffers.size()),
        is_touched(problem.buffers.size()) {
    for (int run = 0; run < runs.count; run++) {
      time += problem.ops[order[run]].time;
      memory.mark(run);
    }
    for (int buffer = 0; buffer < int(usage.size()); buffer++) {
      legal &= trace(buffer, usage[buffer]);
      time -= usage[buffer].fused_time;
      count(buffer, +1);
    }
    memory.settle();
  }

  // The first run at or after `place` that reads the latest result of `buffer`, or NONE.
  int next_reader(int buffer, i64 place) const {
    const Buffer& info = problem.buffers[buffer];
    int found = NONE;
    for (int op : info.readers) {
      int run = runs.first_after(op, place - 1);
      if (run != NONE && (found == NONE || runs.label(run) < runs.label(found))) found = run;
    }
    int rewrite = runs.first_after(info.producer, place - 1);
    return found != NONE && rewrite != NONE && runs.label(rewrite) < runs.label(found) ? NONE : found;
  }

  // The last run before `place` that writes or reads `buffer`.
  int previous_use(int buffer, i64 place) const {
    const Buffer& info = problem.buffers[buffer];
    int found = runs.last_before(info.producer, place);
    for (int op : info.readers) {
      int run = runs.last_before(op, place);
      if (run != NONE && (found == NONE || runs.label(run) > runs.label(found))) found = run;
    }
    return found;
  }

  bool is_reduction(int op, i64 bytes_read) const {
    i64 written = 0;
    for (int buffer : problem.ops[op].writes) written += problem.buffers[buffer].size;
    return written * 8 <= bytes_read;
  }

  bool review() {
    erase_unread_runs();
    reviewed_time = time;
    for (Runs::Edit edit : runs.journal) {
      const Op& op = problem.ops[runs[edit.run].op];
      if (!is_placed_legally(runs[edit.run].op)) return false;
      reviewed_time += edit.inserted ? op.time : -op.time;
      for (int buffer : op.reads) touch(buffer);
      for (int buffer : op.writes) touch(buffer);
      if (problem.fuses) touch_kernel_before(edit.run);
    }
    if (drafts.size() < touched.size()) drafts.resize(touched.size());
    for (size_t i = 0; i < touched.size(); i++) {
      if (!trace(touched[i], drafts[i])) return false;
      reviewed_time += usage[touched[i]].fused_time - drafts[i].fused_time;
    }
    return true;
  }

  void measure() {
    swap_drafts();
    memory.settle();
    measured = true;
  }

  void accept() {
    time = reviewed_time;
    runs.commit();
    forget();
  }

  void reject() {
    if (measured) swap_drafts();
    runs.undo();
    if (measured) memory.settle();
    forget();
  }

 private:
  static constexpr int KERNEL_REACH = 12;  // Runs further apart are not expected to fuse.
  Ids touched, readers;
  std::vector<char> is_touched;
  std::vector<Usage> drafts;
  bool measured = false;

  void touch(int buffer) {
    if (!is_touched[buffer]) touched.push_back(buffer);
    is_touched[buffer] = true;
  }

  // An edit can split or join the kernel that it sits in.
  void touch_kernel_before(int run) {
    for (int step = 0; step < KERNEL_REACH; step++) {
      run = runs[run].prev;
      const Op& op = problem.ops[runs[run].op];
      if (!op.loop) return;
      for (int buffer : op.reads)
        if (problem.buffers[buffer].traffic) touch(buffer);
      for (int buffer : op.writes)
        if (problem.buffers[buffer].traffic) touch(buffer);
    }
  }

  void forget() {
    for (int buffer : touched) is_touched[buffer] = false;
    touched.clear();
    measured = false;
  }

  void count(int buffer, int sign) {
    if (i64 size = problem.buffers[buffer].size)
      for (Life life : usage[buffer].lives) memory.add(size, life, sign);
  }

  void swap_drafts() {
    for (Runs::Edit edit : runs.journal) memory.mark(edit.run);
    for (size_t i = 0; i < touched.size(); i++) {
      auto &now = usage[touched[i]].lives, &then = drafts[i].lives;
      bool same = std::equal(now.begin(), now.end(), then.begin(), then.end(), [](Life a, Life b) {
        return a.birth == b.birth && a.death == b.death && a.overwritten == b.overwritten;
      });
      if (!same) count(touched[i], -1);
      std::swap(usage[touched[i]], drafts[i]);
      if (!same) count(touched[i], +1);
    }
  }

  bool is_needed(int run) const {
    const Op& op = problem.ops[runs[run].op];
    if (op.required && runs.of_op[runs[run].op][0] == run) return true;
    for (int buffer : op.writes)
      if (next_reader(buffer, runs.label(run) + 1) != NONE) return true;
    return false;
  }

  void erase_if_unread(int run) {
    if (run != NONE && runs[run].alive && !is_needed(run)) runs.erase(run);
  }

  void erase_unread_runs() {
    for (size_t i = 0; i < runs.journal.size(); i++) {  // The journal grows as runs go.
      Runs::Edit edit = runs.journal[i];
      int op = runs[edit.run].op;
      i64 place = runs.label(edit.run);
      if (edit.inserted) {
        erase_if_unread(edit.run);
        erase_if_unread(runs.last_before(op, place));
      } else {
        for (int buffer : problem.ops[op].reads)
          erase_if_unread(runs.last_before(problem.buffers[buffer].producer, place));
      }
    }
  }

  bool is_placed_legally(int id) const {
    const Op& op = problem.ops[id];
    const Ids& own = runs.of_op[id];
    if (own.empty()) return !op.required && op.before.empty();
    if (op.once && own.size() > 1) return false;
    for (int earlier : op.after)
      if (runs.last_before(earlier, runs.label(own[0])) == NONE) return false;
    for (int later : op.before)
      if (runs.last_before(later, runs.label(own[0])) != NONE) return false;
    return true;
  }

  // The last run of the kernel that `run` is in. Much shorter loops between them do not split it.
  int kernel_end(int run) const {
    i64 loop = problem.ops[runs[run].op].loop;
    for (int step = 0, next = runs[run].next; loop && step < KERNEL_REACH; step++, next = runs[next].next) {
      i64 other = problem.ops[runs[next].op].loop;
      if (other == loop) run = next;
      else if (other == 0 || other * 8 > loop) break;
    }
    return run;
  }

  // Works out the lives of one buffer. False if a read has no result that it may take.
  bool trace(int buffer, Usage& out) {
    const Buffer& info = problem.buffers[buffer];
    const Ids& births = runs.of_op[info.producer];
    out.lives.clear();
    out.fused_time = 0;
    if (info.kind == REPLAY_STATE) {
      if (births.size() > 1) out.lives.push_back({births.front(), births.back(), false});
      return true;
    }
    readers.clear();
    for (int op : info.readers) readers.insert(readers.end(), runs.of_op[op].begin(), runs.of_op[op].end());
    std::sort(readers.begin(), readers.end(), [this](int a, int b) { return runs.label(a) < runs.label(b); });
    if (!readers.empty() && (births.empty() || runs.label(readers[0]) < runs.label(births[0]))) return false;

    auto reader = readers.begin();
    for (size_t i = 0; i < births.size(); i++) {
      int birth = births[i], death = birth;
      i64 rewritten = runs.label(i + 1 < births.size() ? births[i + 1] : runs.end);
      bool returned = false, stored = false, shared = false;
      int kernel = info.traffic ? kernel_end(birth) : birth;
      for (; reader != readers.end() && runs.label(*reader) <= rewritten; death = *reader++) {
        returned |= info.kind == OUTPUT && *reader == runs.boundary;
        if (runs.label(*reader) <= runs.label(kernel)) {
          out.fused_time += info.traffic;
          shared |= death != birth && !is_reduction(runs[death].op, info.size);
        } else {
          stored = true, shared = false;
          kernel = info.traffic ? kernel_end(*reader) : *reader;
        }
      }
      bool saved = !runs.in_backward(birth) && runs.in_backward(death);
      if (saved && !info.savable) return false;
      if (info.kind == SNAPSHOT && !saved) continue;
      if (info.foldable && death != birth && !stored) {  // It never leaves the registers.
        out.fused_time += info.traffic;
        // But it stands for the memory of an input that it may have taken over, and passes that on.
        if (problem.ops[info.producer].overwrites.empty()) continue;
      }
      // An input cannot be overwritten while another result of the same loop still needs it.
      const Ids& targets = problem.ops[runs[death].op].overwrites;
      bool overwritten = !returned && !shared && std::count(targets.begin(), targets.end(), buffer);
      // A kernel holds its inputs until it has written all its results.
      out.lives.push_back({birth, returned ? runs.end : overwritten ? death : kernel, overwritten});
    }
    return true;
  }
};

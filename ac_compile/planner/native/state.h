// A schedule with its time and memory, kept current as runs are inserted and erased.
//
// An edit goes: change `runs`, `review` (is it legal, and how long does it take?), `measure`
// (its memory), then `accept`; `reject` may follow any of these.
#pragma once

#include <utility>

#include "memory.h"

class State {
 public:
  using Lives = std::vector<Life>;
  struct Usage {
    Lives lives;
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
        is_touched(problem.buffers.size()),
        kernel_ends(order.size()) {
    for (int run = 0; run < runs.count; run++) {
      time += problem.ops[order[run]].time;
      memory.mark(run);
      kernel_ends[run] = find_kernel_end(run);
    }
    for (int buffer = 0; buffer < int(usage.size()); buffer++) {
      legal &= trace(buffer, usage[buffer]);
      time -= usage[buffer].fused_time;
      count(buffer, usage[buffer].lives.begin(), usage[buffer].lives.end(), +1);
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
    kernel_ends.resize(runs.pool.size());
    for (Runs::Edit edit : runs.journal) {
      const Op& op = problem.ops[runs[edit.run].op];
      if (!is_placed_legally(runs[edit.run].op)) return false;
      reviewed_time += edit.inserted ? op.time : -op.time;
      for (int buffer : op.reads) touch(buffer);
      for (int buffer : op.writes) touch(buffer);
      if (edit.inserted) kernel_ends[edit.run] = find_kernel_end(edit.run);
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
    for (auto [run, end] : former_ends) kernel_ends[run] = end;
    if (measured) memory.settle();
    forget();
  }

 private:
  static constexpr int KERNEL_REACH = 12;  // Runs further apart are not expected to fuse.
  struct Reader {
    i64 label;
    int run;
  };
  std::vector<Reader> readers;
  Ids touched;
  std::vector<char> is_touched;
  std::vector<Usage> drafts;
  bool measured = false;
  Ids kernel_ends;  // By run. They are kept so that an edit traces only the buffers of kernels that it changes.
  std::vector<std::pair<int, int>> former_ends;  // Runs and their entries there, for `reject`.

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
      int end = find_kernel_end(run);
      if (end == kernel_ends[run]) continue;
      former_ends.push_back({run, std::exchange(kernel_ends[run], end)});
      for (int buffer : op.reads)
        if (problem.buffers[buffer].traffic) touch(buffer);
      for (int buffer : op.writes)
        if (problem.buffers[buffer].traffic) touch(buffer);
    }
  }

  void forget() {
    for (int buffer : touched) is_touched[buffer] = false;
    touched.clear();
    former_ends.clear();
    measured = false;
  }

  void count(int buffer, Lives::iterator first, Lives::iterator end, int sign) {
    if (i64 size = problem.buffers[buffer].size)
      for (; first != end; first++) memory.add(size, *first, sign);
  }

  void swap_drafts() {
    for (Runs::Edit edit : runs.journal) memory.mark(edit.run);
    for (size_t i = 0; i < touched.size(); i++) {
      auto &now = usage[touched[i]].lives, &then = drafts[i].lives;
      // An edit changes few of a buffer's lives, and those are side by side.
      auto [old_first, new_first] = std::mismatch(now.begin(), now.end(), then.begin(), then.end());
      auto old_end = now.end(), new_end = then.end();
      while (old_end != old_first && new_end != new_first && old_end[-1] == new_end[-1]) old_end--, new_end--;
      count(touched[i], old_first, old_end, -1);
      count(touched[i], new_first, new_end, +1);
      std::swap(usage[touched[i]], drafts[i]);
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
  int find_kernel_end(int run) const {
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
    for (int op : info.readers)
      for (int run : runs.of_op[op]) readers.push_back({runs.label(run), run});
    std::sort(readers.begin(), readers.end(), [](Reader a, Reader b) { return a.label < b.label; });
    if (!readers.empty() && (births.empty() || readers[0].label < runs.label(births[0]))) return false;

    auto reader = readers.begin();
    for (size_t i = 0; i < births.size(); i++) {
      int birth = births[i], death = birth;
      i64 rewritten = runs.label(i + 1 < births.size() ? births[i + 1] : runs.end);
      bool returned = false, stored = false, shared = false;
      int kernel = info.traffic ? kernel_ends[birth] : birth;
      for (; reader != readers.end() && reader->label <= rewritten; death = reader++->run) {
        returned |= info.kind == OUTPUT && reader->run == runs.boundary;
        if (reader->label <= runs.label(kernel)) {
          out.fused_time += info.traffic;
          shared |= death != birth && !is_reduction(runs[death].op, info.size);
        } else {
          stored = true, shared = false;
          kernel = info.traffic ? kernel_ends[reader->run] : reader->run;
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

// The planner's Problem, unpacked from the integers that simulator.py sends.
#pragma once

#include <cstdint>
#include <vector>

using i64 = std::int64_t;
using Ids = std::vector<int>;

enum Kind { TEMPORARY, OUTPUT, SNAPSHOT, REPLAY_STATE };

struct Buffer {
  i64 size, traffic;
  Kind kind;
  bool savable, foldable;
  int producer;
  Ids readers;
};

struct Op {
  i64 time, scratch, loop;
  bool once, required;
  int twin;  // The same op in another layer, or -1.
  Ids reads, writes, after, overwrites, before;
};

struct Problem {
  std::vector<Op> ops;
  std::vector<Buffer> buffers;
  int boundary;
  bool fuses = false;

  explicit Problem(const i64* next) {
    auto list = [&next] {
      Ids ids(next + 1, next + 1 + *next);
      next += 1 + ids.size();
      return ids;
    };
    ops.resize(*next++);
    buffers.resize(*next++);
    boundary = int(*next++);
    for (Buffer& buffer : buffers) {
      buffer.size = *next++;
      buffer.traffic = *next++;
      buffer.kind = Kind(*next++);
      buffer.savable = *next++;
      buffer.foldable = *next++;
    }
    for (int id = 0; id < int(ops.size()); id++) {
      Op& op = ops[id];
      op.time = *next++;
      op.scratch = *next++;
      op.once = *next++;
      op.required = *next++;
      op.loop = *next++;
      op.twin = int(*next++);
      op.reads = list();
      op.writes = list();
      op.after = list();
      op.overwrites = list();
      fuses |= op.loop > 0;
      for (int buffer : op.reads) buffers[buffer].readers.push_back(id);
      for (int buffer : op.writes) buffers[buffer].producer = id;
      for (int earlier : op.after) ops[earlier].before.push_back(id);
    }
  }

  bool is_marker(int op) const { return op == 0 || op == boundary || op + 1 == int(ops.size()); }
};

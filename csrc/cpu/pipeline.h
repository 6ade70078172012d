// NMS on one image: rank, split by class, suppress within each class, and list what is kept.
#pragma once

#include "classes.h"
#include "greedy.h"
#include "ranking.h"

namespace flashnms::cpu::FLASHNMS_ISA {

// Settles whole classes. `members` index `items`; kept[i] is set for items[i], and keepers[id].
template <class Rule, class Batch>
void settle_classes(const Source<Batch>& source, const Rule& rule, const Item* items,
                    const Item* members, uint32_t count, uint8_t* kept, int64_t* keepers,
                    Worker& worker) {
  using T = typename Rule::Real;
  using Shape = typename Rule::Shape;
  Arena& arena = worker.arena;
  const auto id = [=](uint32_t i) { return index_of(items[index_of(members[i])]); };
  arena.reserve(count * (sizeof(Shape) + (Rule::kExact ? 0 : sizeof(Box<T>)) + 5) + 2048);
  Shape* shapes = arena.take<Shape>(count + kWidth);
  source.fetch_shapes(count, id, shapes);
  Box<T>* boxes;
  if constexpr (Rule::kExact) {
    boxes = shapes;
  } else {
    boxes = arena.take<Box<T>>(count + kWidth);
    for (uint32_t i = 0; i < count; ++i) boxes[i] = rule.bounds(shapes[i]);
  }
  for (uint32_t lane = 0; lane < kWidth; ++lane) boxes[count + lane] = {0, 0, 1, 1};

  uint8_t* flags = arena.take<uint8_t>(count + kWidth);
  uint32_t* local = keepers ? arena.take<uint32_t>(count) : nullptr;
  for (uint32_t begin = 0, end; begin < count; begin = end) {
    end = class_start(members, begin + 1, count);
    const uint32_t size = end - begin;
    for (uint32_t i = 0; keepers && i < size; ++i) local[i] = i;
    flags[begin] = 1;
    if (size > 1) {
      suppress(Group<Rule>{rule, size, boxes + begin, shapes + begin, flags + begin, local},
               worker);
    }
    for (uint32_t i = 0; keepers && i < size; ++i) keepers[id(begin + i)] = id(begin + local[i]);
  }
  for (uint32_t i = 0; i < count; ++i) kept[index_of(members[i])] = flags[i];
}

// Moves the kept ones of `items`, which are in rank order, to the front. Returns their number.
template <class Rule, class Batch>
uint32_t settle(const Source<Batch>& source, const Rule& rule, Item* items, uint32_t count,
                int64_t* keepers, Worker& worker) {
  if (!(rule.threshold < 1)) {
    for (uint32_t i = 0; keepers && i < count; ++i) keepers[i] = i;
    return count;
  }
  const Arena::Scope scope(worker.arena);
  const Item* members = by_class(source, items, count, worker);
  uint8_t* kept = worker.arena.take<uint8_t>(count);
  for_class_runs(members, count, 1 << 13, worker, [&](uint32_t begin, uint32_t end, Worker& own) {
    settle_classes(source, rule, items, members + begin, end - begin, kept, keepers, own);
  });
  uint32_t kept_count = 0;
  for (uint32_t i = 0; i < count; ++i) {
    items[kept_count] = items[i];
    kept_count += kept[i];
  }
  return kept_count;
}

// What select() usually takes from the arena, with the ranking's own items.
template <class Rule>
size_t bytes_to_select(size_t count, size_t limit) {
  using T = typename Rule::Real;
  const size_t per_box = 32 + (Rule::kExact ? 0 : sizeof(RotatedBox)) + sizeof(Box<T>);
  if (count <= 3 * kMostScanned) return count * per_box;
  return 16 * count + lesser(count, 8 * limit) * (per_box - 8 + Tree<T>::kBytesPerBox);
}

// NMS on the best `top` of a ranking, until `limit` are kept. Leaves them at the front of its
// items, and returns their number.
//
// It takes the ranking in waves, each sized to reach the limit at the rate seen so far. The boxes
// kept so far lead each wave and are kept again, so a wave needs no other state.
template <class Rule, class Batch>
uint32_t select(const Source<Batch>& source, const Rule& rule, Ranking& ranking, int64_t top,
                int64_t limit, int64_t* keepers, Worker& worker) {
  top = lesser<int64_t>(top, ranking.count);
  limit = lesser(limit, top);
  int64_t done = 0, kept = 0;
  while (done < top && kept < limit) {
    const int64_t expected = done ? lesser(top, (limit - kept) * done / kept) * 5 / 4 : 3 * limit;
    const int64_t wave = lesser(top - done, greater(expected, done / 2 + kWidth));
    ranking.rank_first(uint32_t(done + wave), worker);
    if (kept < done) memmove(ranking.items + kept, ranking.items + done, wave * sizeof(Item));
    kept = settle(source, rule, ranking.items, uint32_t(kept + wave), keepers, worker);
    done += wave;
  }
  return uint32_t(lesser(kept, limit));
}

}  // namespace flashnms::cpu::FLASHNMS_ISA

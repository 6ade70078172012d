// NMS on one image: rank, split by class, suppress within each class, and list what is kept.
#pragma once

#include "classes.h"
#include "greedy.h"
#include "ranking.h"

namespace flashnms::cpu::FLASHNMS_ISA {

constexpr uint32_t kClassGrain = 1 << 13;  // Boxes for each thread that takes classes.

// Settles whole classes. `members` index `items`; kept[i] is cleared if items[i] is dropped.
template <class Rule, class Batch>
void settle_classes(const Source<Batch>& source, const Rule& rule, const Item* items,
                    const Item* members, uint32_t count, uint8_t* kept, int64_t* keepers,
                    Worker& worker) {
  using T = typename Rule::Real;
  using Shape = typename Rule::Shape;
  if constexpr (Rule::kPlain) keepers = nullptr;
  uint32_t repeats = 0;
  for (uint32_t i = 1; i < count && !repeats; ++i)
    repeats = key_of(members[i] ^ members[i - 1]) == 0;
  if (!repeats && !keepers) return;

  Arena& arena = worker.arena;
  const auto id = [=](uint32_t i) { return index_of(items[index_of(members[i])]); };
  arena.reserve(count * (sizeof(Shape) + (Rule::kExact ? 0 : sizeof(Box<T>)) + 5) + Arena::kSlack);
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
    for (uint32_t i = 0; keepers && i < count; ++i)
      keepers[index_of(items[i])] = index_of(items[i]);
    return count;
  }
  const Arena::Scope scope(worker.arena);
  const Item* members = by_class(source, items, count, worker);
  uint8_t* kept = worker.arena.take<uint8_t>(count);
  memset(kept, 1, count);
  for_class_runs(
      members, count, kClassGrain, worker, [&](uint32_t begin, uint32_t end, Worker& own) {
        settle_classes(source, rule, items, members + begin, end - begin, kept, keepers, own);
      });
  uint32_t kept_count = 0;
  for (uint32_t i = 0; i < count; ++i) {
    items[kept_count] = items[i];
    kept_count += kept[i];
  }
  return kept_count;
}

// Where a sample shows that one box drops most others, takes out those that the best box drops,
// in the order in which they lie, so that they are never sorted.
template <class Rule>
void clear_pile(const Source<Candidates>& source, const Rule& rule, Ranking& ranking,
                int64_t* keepers) {
  using T = typename Rule::Real;
  constexpr uint32_t kChunk = 16 * kWidth;
  if (ranking.count < kChunk || source.has_classes()) return;
  Item* const items = ranking.items;
  const uint32_t count = ranking.count;
  Box<T> boxes[kChunk], box;
  Block<T> block;
  const auto hits_from = [&](uint32_t first) {
    block.fill([&](uint32_t lane) { return boxes + first + lane; });
    return rule.hits(box, box.area(), block) & rule.active(block);
  };
  const auto sample = [&](uint32_t i) { return index_of(items[share(count, i, kWidth + 1)]); };
  source.fetch_shapes(kWidth + 1, sample, boxes);
  box = boxes[kWidth];
  if (__builtin_popcount(hits_from(0)) < int(kWidth / 2)) return;

  uint32_t place = 0;
  if (ranking.order != Order::by_rank) {
    Item best = items[0];
    for (uint32_t i = 0; i < count; ++i) {
      if (items[i] < best) best = items[place = i];
    }
  }
  source.fetch_shapes(1, [&](uint32_t) { return index_of(items[place]); }, &box);
  if (!is_solid(box)) return;
  for (uint32_t id = 0; keepers && id < count; ++id) keepers[id] = index_of(items[place]);
  uint32_t left = 0;
  for (uint32_t chunk = 0; chunk < count; chunk += kChunk) {
    const uint32_t size = lesser(kChunk, count - chunk);
    source.fetch_shapes(size, [=](uint32_t i) { return index_of(items[chunk + i]); }, boxes);
    for (uint32_t first = 0; first < size; first += kWidth) {
      Mask stay = ~hits_from(first) & first_lanes(size - first);
      if (place - (chunk + first) < kWidth) stay |= Mask(1) << place % kWidth;
      for (; stay; stay &= stay - 1) items[left++] = items[chunk + first + first_lane(stay)];
    }
  }
  ranking.count = left;
}

// What select() usually takes from the arena, with the ranking's own items.
template <class Rule>
size_t bytes_to_select(const Candidates& in, size_t limit, const Worker& worker) {
  const size_t count = in.count;
  // Threads that take classes bring their own memory.
  if (in.classes.data && worker.threads_for(count, kClassGrain) > 1) return 33 * count;
  using T = typename Rule::Real;
  const size_t per_box = 32 + (Rule::kExact ? 0 : sizeof(RotatedBox)) + sizeof(Box<T>);
  if (count <= kAlwaysScanned) return count * per_box;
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
  if constexpr (Rule::kExact && std::is_same_v<Batch, Candidates>) {
    if (limit >= ranking.count) clear_pile(source, rule, ranking, keepers);
  }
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

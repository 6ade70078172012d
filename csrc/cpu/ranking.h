// The candidates of one image in rank order, sorted no further than they are needed.
#pragma once

#include "sort.h"

namespace flashnms::cpu::FLASHNMS_ISA {

// How far a list of (score key, id) items is from rank order when it is handed over.
enum class Order { any, by_id, by_rank };

class Ranking {
 public:
  Item* const items;
  uint32_t count;  // May be lowered before any item is placed.
  const Order order;

  Ranking(Item* items, uint32_t count, Order order)
      : items(items), count(count), order(order), ranked_(order == Order::by_rank ? count : 0) {}

  // Puts the best `wanted` items in their places. Items that an earlier call placed are not read.
  void rank_first(uint32_t wanted, Worker& worker) {
    for (uint32_t caution = 1; ranked_ < wanted; caution *= 2) {
      const uint32_t chosen = bring_forward(wanted - ranked_, caution, worker);
      (order == Order::any ? sort_items_fully : sort_items)(items + ranked_, chosen, worker);
      ranked_ += chosen;
    }
  }

 private:
  // Moves the best of the unranked items ahead of the others, both in their present order, and
  // returns how many they are. A sample sets the cut, so they are only likely to be `wanted`.
  uint32_t bring_forward(uint32_t wanted, uint32_t caution, Worker& worker) {
    Item* rest = items + ranked_;
    const uint32_t size = count - ranked_;
    const uint64_t place = (uint64_t(wanted) * (kFewItems * 5 / 4) / size + 2) * caution;
    if (size < 4 * kFewItems || place >= kFewItems / 2) return size;
    Item sample[kFewItems];
    for (uint32_t i = 0; i < kFewItems; ++i) sample[i] = rest[share(size, i, kFewItems)];
    sort_few(sample, kFewItems);
    const Item cut = sample[place];

    const Arena::Scope scope(worker.arena);
    Item* const end = worker.arena.take<Item>(size) + size;
    Item *best = end, *others = rest + size;
    for (uint32_t i = size; i-- > 0;) {
      const Item item = rest[i];
      best[-1] = others[-1] = item;
      best -= item <= cut;
      others -= item > cut;
    }
    memcpy(rest, best, size_t(end - best) * sizeof(Item));
    return uint32_t(end - best);
  }

  uint32_t ranked_;
};

// Ranks `items`, which are in order of id, by 64-bit `key(id)`.
template <class Key>
Ranking rank_wide(Item* items, uint32_t count, Key key, Worker& worker) {
  const Arena::Scope scope(worker.arena);
  uint32_t* ids = worker.arena.take<uint32_t>(count);
  for (uint32_t i = 0; i < count; ++i) ids[i] = index_of(items[i]);
  sort_wide([=](uint32_t i) { return key(ids[i]); }, items, count, worker);
  for (uint32_t i = 0; i < count; ++i) items[i] = ids[index_of(items[i])];
  return {items, count, Order::by_rank};
}

// The boxes of an image whose scores pass.
inline Ranking ranking_of(const Candidates& in, int64_t image, Worker& worker) {
  const uint32_t valid = uint32_t(in.valid(image));
  Item* items = worker.arena.take<Item>(valid);
  if (in.scores.dtype == Dtype::f32 && in.scores.stride[1] == 1 && in.passing.holds_all()) {
    const float* scores = static_cast<const float*>(in.scores.data) + in.score_offset(image, 0);
    worker.split(valid, worker.threads_for_pass(valid), [=](uint32_t begin, uint32_t end, int) {
      for (size_t id = begin; id < end; ++id) items[id] = make_item(score_key(scores[id]), id);
    });
    return {items, valid, Order::by_id};
  }
  const Candidates local = in;  // Stores to `items` could otherwise change its strides.
  uint32_t count = 0;
  for (uint32_t id = 0; id < valid; ++id) {
    const uint64_t key = local.key(image, id);
    items[count] = make_item(uint32_t(key), id);
    count += local.passing.holds(key);
  }
  if (is_single(in.scores.dtype)) return {items, count, Order::by_id};
  return rank_wide(items, count, [&](uint32_t id) { return in.key(image, id); }, worker);
}

}  // namespace flashnms::cpu::FLASHNMS_ISA

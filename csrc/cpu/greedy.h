// Greedy NMS on the boxes of one class, which come in rank order.
#pragma once

#include "tree.h"

namespace flashnms::cpu::FLASHNMS_ISA {

template <class Rule>
struct Group {
  using T = typename Rule::Real;

  Rule rule;
  uint32_t count;
  const Box<T>* boxes;                 // kWidth more can be read.
  const typename Rule::Shape* shapes;  // The boxes themselves, unless they are only bounds.
  uint8_t* kept;                       // Out. kWidth more can be written.
  uint32_t* keepers;                   // Optional. Holds each index; a dropped box's is replaced.

  // Fills the block from box `first` on, and returns its active lanes.
  FLASHNMS_INLINE Mask load(uint32_t first, Block<T>& block) const {
    const Box<T>* from = boxes + first;
    for (uint32_t lane = 0; lane < kWidth; ++lane) block.set(lane, from[lane]);
    return rule.active(block) & first_lanes(count - first);
  }

  // Which lanes of `hits` the kept box `better` drops. `index(lane)` is the box in a lane.
  template <class Index>
  FLASHNMS_INLINE Mask drop(uint32_t better, Mask hits, Index index) const {
    if (Rule::kExact && !keepers) return hits;
    for (Mask rest = hits; rest; rest &= rest - 1) {
      const uint32_t worse = index(first_lane(rest));
      bool dropped = true;
      if constexpr (!Rule::kExact) {
        dropped = better < worse && rule.confirm(shapes[better], shapes[worse]);
      }
      if (!dropped) hits ^= rest & -rest;
      if (dropped && keepers) keepers[worse] = better;
    }
    return hits;
  }
};

// Tests each block of boxes against every box kept so far, until more than `most_kept` are.
// Returns how many boxes it has settled.
template <class Rule>
uint32_t scan(const Group<Rule> group, uint32_t most_kept, Arena& arena) {
  const Arena::Scope scope(arena);
  uint32_t* kept = arena.take<uint32_t>(lesser(group.count, most_kept) + kWidth);
  uint32_t kept_count = 0, first = 0;
  for (; first < group.count && kept_count < most_kept; first += kWidth) {
    Block<typename Rule::Real> block;
    const Mask active = group.load(first, block);
    Mask open = active;
    const auto apply = [&](uint32_t better) __attribute__((always_inline)) {
      const Mask hits = group.rule.hits(group.boxes[better], block) & open;
      open ^= group.drop(better, hits, [&](uint32_t lane) { return first + lane; });
    };
    for (uint32_t k = 0; k < kept_count; ++k) apply(kept[k]);
    for (uint32_t lane = 0; lane < kWidth; ++lane) group.kept[first + lane] = 0;
    for (Mask odd = ~active & first_lanes(group.count - first); odd; odd &= odd - 1) {
      group.kept[first + first_lane(odd)] = 1;
    }
    while (open) {
      const uint32_t better = kept[kept_count++] = first + first_lane(open);
      group.kept[better] = 1;
      open &= open - 1;
      apply(better);
    }
  }
  return lesser(first, group.count);
}

// Settles the boxes from `settled` on. They and the boxes kept before them go into a tree, from
// which each box that is kept removes those that it drops.
template <class Rule>
void sweep(const Group<Rule> group, uint32_t settled, Worker& worker) {
  using T = typename Rule::Real;
  constexpr uint32_t kBatch = Tree<T>::kMostQueries;
  const Arena::Scope scope(worker.arena);
  worker.arena.reserve(group.count * (Tree<T>::kBytesPerBox + 12));
  uint32_t* slots = worker.arena.take<uint32_t>(group.count);
  Item* items = worker.arena.take<Item>(group.count);

  // Boxes outside the tree get a slot that is emptied before they come up.
  uint32_t count = 0;
  for (uint32_t first = 0; first < group.count; first += kWidth) {
    Block<T> block;
    Mask chosen = group.load(first, block);
    const uint32_t size = lesser(kWidth, group.count - first);
    if (first >= settled && chosen == first_lanes(kWidth)) {
      for (uint32_t lane = 0; lane < kWidth; ++lane) items[count + lane] = first + lane;
      memset(group.kept + first, 0, kWidth);
      count += kWidth;
      continue;
    }
    for (uint32_t index = first; index < first + size; ++index, chosen >>= 1) {
      const bool undropped = index >= settled || group.kept[index];
      group.kept[index] = undropped && !(chosen & 1);
      slots[index] = UINT32_MAX;
      items[count] = index;
      count += undropped & chosen;
    }
  }
  if (count == 0) return;
  Tree<T> tree(group.boxes, items, count, group.rule.reach(), worker);
  for (uint32_t leaf = 0; leaf < tree.leaf_count(); ++leaf) {
    for (uint32_t slot = (leaf + 1) * kWidth, i = 0; i < kWidth; ++i)
      --slot, slots[tree.member(slot)] = slot;
  }

  // The boxes of a batch search together, and one that an earlier one drops has searched in vain.
  for (uint32_t next = 0, wanted = kBatch; next < group.count;) {
    uint32_t indices[kBatch], own_slots[kBatch], size = 0;
    for (; next < group.count && size < wanted; ++next) {
      if (slots[next] == UINT32_MAX) continue;
      indices[size] = next;
      size += tree.holds(slots[next]);
    }
    Box<T> queries[kBatch];
    for (uint32_t query = 0; query < size; ++query) {
      queries[query] = group.boxes[indices[query]];
      own_slots[query] = slots[indices[query]];
    }
    tree.search(queries, size, [&, group](uint32_t query, uint32_t leaf) {
      const uint32_t own = own_slots[query];
      const Mask itself = Mask(own / kWidth == leaf) << own % kWidth;
      const Mask open = tree.live(leaf) & ~itself & -Mask(tree.holds(own));
      const Mask hits = group.rule.hits(queries[query], tree.leaf(leaf)) & open;
      const auto index = [&](uint32_t lane) { return tree.member(leaf * kWidth + lane); };
      tree.remove(leaf, group.drop(indices[query], hits, index));
    });
    uint32_t kept = 0;
    for (uint32_t query = 0; query < size; ++query) {
      const uint32_t own = own_slots[query];
      kept += group.kept[indices[query]] = tree.holds(own);
      tree.remove(own / kWidth, Mask(1) << own % kWidth);
    }
    wanted = clamped(2 * kept, 1u, kBatch);
  }
}

// A box costs the scan in proportion to the boxes kept, and the tree about as much as this many.
constexpr uint32_t kMostScanned = 192;

template <class Rule>
void suppress(const Group<Rule>& group, Worker& worker) {
  const Path forced = worker.call.forced;
  uint32_t most_kept = group.count <= 3 * kMostScanned ? group.count : kMostScanned;
  if (forced == Path::tree) most_kept = group.count > 2 * kWidth;
  if (forced == Path::scan || !group.rule.prunes()) most_kept = group.count;
  const uint32_t settled = scan(group, most_kept, worker.arena);
  if (settled < group.count) sweep(group, settled, worker);
}

}  // namespace flashnms::cpu::FLASHNMS_ISA

// Greedy NMS on the boxes of one class, which come in rank order, while few are kept.
#pragma once

#include "arena.h"
#include "rules.h"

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

  bool assigns() const { return !Rule::kPlain && keepers; }

  // Fills the block from box `first` on, and returns its active lanes.
  FLASHNMS_INLINE Mask load(uint32_t first, Block<T>& block) const {
    const Box<T>* from = boxes + first;
    block.fill([=](uint32_t lane) { return from + lane; });
    return rule.active(block) & first_lanes(count - first);
  }

  // Which lanes of `hits` the kept box `better` drops. `index(lane)` is the box in a lane.
  template <class Index>
  FLASHNMS_INLINE Mask drop(uint32_t better, Mask hits, Index index) const {
    if (Rule::kExact && !assigns()) return hits;
    for (Mask rest = hits; rest; rest &= rest - 1) {
      const uint32_t worse = index(first_lane(rest));
      bool dropped = true;
      if constexpr (!Rule::kExact) {
        dropped = better < worse && rule.confirm(shapes[better], shapes[worse]);
      }
      if (!dropped) hits ^= rest & -rest;
      if (dropped && assigns()) keepers[worse] = better;
    }
    return hits;
  }
};

// Tests each block of boxes against every box kept so far, until more than `most_kept` are.
// Returns how many boxes it has settled.
template <class Rule>
uint32_t scan(const Group<Rule> group, uint32_t most_kept, Arena& arena) {
  using T = typename Rule::Real;
  const Arena::Scope scope(arena);
  const uint32_t room = lesser(group.count, most_kept) + kWidth;
  uint32_t* indices = arena.take<uint32_t>(room);
  Box<T>* boxes = arena.take<Box<T>>(room);
  T* areas = arena.take<T>(room);
  uint32_t kept = 0, first = 0;
  for (; first < group.count && kept < most_kept; first += kWidth) {
    Block<T> block;
    const Mask active = group.load(first, block);
    Mask open = active;
    const auto apply = [&](uint32_t better, const Box<T>& box,
                           T area) __attribute__((always_inline)) {
      const Mask hits = group.rule.hits(box, area, block) & open;
      open ^= group.drop(better, hits, [&](uint32_t lane) { return first + lane; });
    };
    if constexpr (Rule::kExact) {
      if (!group.assigns()) open &= ~group.rule.any_hits(boxes, areas, kept, block);
    }
    if (!Rule::kExact || group.assigns()) {
      for (uint32_t k = 0; k < kept; ++k) apply(indices[k], boxes[k], areas[k]);
    }
    for (uint32_t lane = 0; lane < kWidth; ++lane) group.kept[first + lane] = 0;
    for (Mask odd = ~active & first_lanes(group.count - first); odd; odd &= odd - 1) {
      group.kept[first + first_lane(odd)] = 1;
    }
    while (open) {
      const uint32_t better = first + first_lane(open);
      const Box<T>& box = group.boxes[better];
      open &= open - 1;
      if (open) apply(better, box, box.area());
      indices[kept] = better, boxes[kept] = box, areas[kept++] = box.area();
      group.kept[better] = 1;
    }
  }
  return lesser(first, group.count);
}

}  // namespace flashnms::cpu::FLASHNMS_ISA

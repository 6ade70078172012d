// The overlap tests, one box against kWidth others. A rule offers:
//
//   Real, Shape       the type of a coordinate, and of a candidate as the source gives it
//   active(block)     the lanes that may drop or be dropped; the others are simply kept
//   hits(box, block)  the active lanes that the box may drop
//   kExact            whether it drops them all; if not, confirm(better, worse) has the last word
//   prunes(), reach() whether a tree may be used, and what it may assume
#pragma once

#include "../problem.h"
#include "lanes.h"

namespace flashnms::cpu::FLASHNMS_ISA {

template <class T>
struct BoxLanes {
  Vector<T> x1, y1, x2, y2;
};

template <class T>
struct alignas(64) Block {
  T x1[kWidth], y1[kWidth], x2[kWidth], y2[kWidth];

  FLASHNMS_INLINE void set(uint32_t lane, const Box<T>& box) {
    x1[lane] = box.x1, y1[lane] = box.y1, x2[lane] = box.x2, y2[lane] = box.y2;
  }
  FLASHNMS_INLINE BoxLanes<T> lanes(uint32_t first) const {
    return {read_lanes(x1 + first), read_lanes(y1 + first), read_lanes(x2 + first),
            read_lanes(y2 + first)};
  }
};

// What two boxes that overlap have in common, beyond that they intersect.
//
// An IoU above t needs an IoU above t on each axis alone. That holds exactly when the ratio of the
// sides is above t, and the sides still meet once each has lost t / (1 + t) of its length at both
// ends. A thousandth is taken off t to cover the rounding of the IoU.
template <class T>
struct Reach {
  // The area of a box with a shorter side may be subnormal, and its IoU then far from the truth.
  static constexpr T kLeastSide = sizeof(T) == 4 ? T(0x1p-50) : T(0x1p-500);

  T least_side = kInfinity<T>;  // Nothing is assumed of a box unless both sides are longer.
  T inset = 0, least_ratio = 0, most_ratio = 0;

  static Reach of_iou(T threshold) {
    if (!(threshold > T(0x1p-10))) return {};
    const T t = lesser(threshold, T(1)) * T(0.999);
    return {kLeastSide, t / (1 + t), t, 1 / t};
  }
};

// These two take a Box or a BoxLanes.
template <class B>
FLASHNMS_INLINE auto is_bounded(const B& b) {
  return (b.x1 - b.x1) + (b.y1 - b.y1) == (b.x2 - b.x2) + (b.y2 - b.y2);
}

// No other box can overlap by more than 0.
template <class B>
FLASHNMS_INLINE auto is_solid(const B& b) {
  return (b.x1 < b.x2) & (b.y1 < b.y2) & is_bounded(b);
}

// The same operations as overlaps() in box.h, in the same order.
template <class T>
struct UprightRule {
  using Real = T;
  using Shape = Box<T>;
  static constexpr bool kExact = true;

  Metric metric;
  T threshold;

  bool prunes() const { return threshold >= 0; }
  Reach<T> reach() const {
    return metric == Metric::iou ? Reach<T>::of_iou(threshold) : Reach<T>{};
  }

  FLASHNMS_INLINE Mask active(const Block<T>& block) const {
    return mask_of<T>([&](uint32_t lane) {
      const BoxLanes<T> b = block.lanes(lane);
      if (threshold >= 0) return is_solid(b);
      const Vector<T> area = (b.x2 - b.x1) * (b.y2 - b.y1);
      return metric == Metric::iou ? area == area : (area == area) & is_bounded(b);
    });
  }

  FLASHNMS_INLINE Mask hits(const Box<T>& box, const Block<T>& block) const {
    const BoxLanes<T> a = {splat(box.x1), splat(box.y1), splat(box.x2), splat(box.y2)};
    const Vector<T> area = (a.x2 - a.x1) * (a.y2 - a.y1);
    const auto above = [&](auto divisor) {
      return mask_of<T>([&](uint32_t lane) {
        const BoxLanes<T> b = block.lanes(lane);
        const Vector<T> width = greater(Vector<T>{}, lesser(a.x2, b.x2) - greater(a.x1, b.x1));
        const Vector<T> height = greater(Vector<T>{}, lesser(a.y2, b.y2) - greater(a.y1, b.y1));
        const Vector<T> inter = width * height;
        return inter / divisor((b.x2 - b.x1) * (b.y2 - b.y1), inter) > threshold;
      });
    };
    if (metric == Metric::ios) return above([&](auto other, auto) { return lesser(area, other); });
    return above([&](auto other, auto inter) { return (area + other) - inter; });
  }
};

// Rotated boxes go through the scan and the tree as their upright bounds.
struct RotatedRule {
  using Real = double;
  using Shape = RotatedBox;
  static constexpr bool kExact = false;

  double threshold;

  bool prunes() const { return threshold >= 0; }
  Reach<double> reach() const { return {}; }

  // Below a threshold of 0, every box with an area meets every other.
  Box<double> bounds(const RotatedBox& box) const {
    constexpr double kNone = kNan<double>;
    if (threshold >= 0 && box.proper()) return box.bounds();
    if (threshold < 0 && box.area() == box.area()) return {0, 0, 1, 1};
    return {kNone, kNone, kNone, kNone};
  }

  FLASHNMS_INLINE Mask active(const Block<double>& block) const {
    return mask_of<double>(
        [&](uint32_t lane) { return block.lanes(lane).x1 <= block.lanes(lane).x2; });
  }

  FLASHNMS_INLINE Mask hits(const Box<double>& a, const Block<double>& block) const {
    return mask_of<double>([&](uint32_t lane) {
      const BoxLanes<double> b = block.lanes(lane);
      return (a.x1 <= b.x2) & (b.x1 <= a.x2) & (a.y1 <= b.y2) & (b.y1 <= a.y2);
    });
  }

  bool confirm(const RotatedBox& better, const RotatedBox& worse) const {
    // The intersection is at most the smaller area, and rounding keeps that order.
    const double smaller = lesser(better.area(), worse.area());
    if (threshold >= 0 && smaller / ((better.area() + worse.area()) - smaller) <= threshold) {
      return false;
    }
    return overlaps(better, worse, Metric::iou, threshold);
  }
};

}  // namespace flashnms::cpu::FLASHNMS_ISA

// Lines boxes up so that those which may overlap lie together.
//
// A box is a point of (x, y, width, height), and the order is that of a k-d tree that halves the
// longest side of each cell: a Morton code, fitted to the boxes at hand. Boxes that share a code
// get a new one, fitted to them alone, so outliers and clusters cost a pass and no more.
// No verdict depends on this order; only the time does.
#pragma once

#include "sort.h"

namespace flashnms::cpu::FLASHNMS_ISA {

// How deep in the k-d tree two neighbours in the order part. Shallow is far apart.
using Depth = uint16_t;

template <class T>
class Curve {
 public:
  Curve(const Box<T>* boxes, Worker& worker) : boxes_(boxes), worker_(worker) {}

  // Orders `items`, whose indices are into the boxes. depths[i] parts item i from the one before;
  // depths[0] is left alone.
  void arrange(Item* items, Depth* depths, uint32_t count, int depth = 0) {
    Code code;
    if (count <= kWidth || depth >= kDeepest || !fit(items, count, code)) {
      for (uint32_t i = 1; i < count; ++i) depths[i] = kDeepest + 32;
      return;
    }
    code.by_shape ? encode_shapes(items, count) : encode(items, count, code);
    sort_items(items, count, worker_);
    for (uint32_t i = 1; i < count; ++i) {
      const uint64_t differing = key_of(items[i] ^ items[i - 1]);
      depths[i] = Depth(depth + code.bits + __builtin_clzll(2 * differing + 1) - 63);
    }
    for (uint32_t begin = 0; begin + kWidth < count; ++begin) {
      if (key_of(items[begin]) != key_of(items[begin + kWidth])) continue;
      const uint32_t end = run_end(items, begin + kWidth, count);
      arrange(items + begin, depths + begin, end - begin, depth + code.bits);
      begin = end - 1;
    }
  }

 private:
  static constexpr int kDeepest = 1000;
  static constexpr int kMostBits = 30, kAxisBits = 22, kShapeBits = 10;
  static constexpr T kFar = sizeof(T) == 4 ? T(0x1p124) : T(0x1p1020);

  struct Point {
    T at[4];
  };

  struct Code {
    bool by_shape;
    int bits;
    T origin[4], scale[4];                      // Map each axis onto kAxisBits bits.
    uint8_t axis[kMostBits], place[kMostBits];  // The source of each bit, from the top.
  };

  // x and y are twice the centre. A step in them parts boxes about as much as one in the sides.
  FLASHNMS_INLINE static Point point_of(const Box<T>& box) {
    T near[4] = {box.x1, box.y1, box.x2, box.y2};
    for (T& value : near) value = clamped(value, -kFar, kFar);
    return {{near[0] + near[2], near[1] + near[3], near[2] - near[0], near[3] - near[1]}};
  }

  // Roughly log2(width / height), in 256ths.
  FLASHNMS_INLINE static int aspect_of(const Box<T>& box) {
    const auto log2 = [](T side) {
      if constexpr (sizeof(T) == 4) {
        return int(bit_cast<uint32_t>(side) >> 15 & 0xffff);
      } else {
        return int(bit_cast<uint64_t>(side) >> 44 & 0x7ffff);
      }
    };
    return log2(box.x2 - box.x1) - log2(box.y2 - box.y1);
  }

  // Aspects from 1/4 to 4 are one shape, from 4 to 64 the next, and so on.
  FLASHNMS_INLINE static uint32_t shape_of(int aspect) {
    return uint32_t(clamped((aspect + 512 + (1 << 19)) >> 10, 0, (1 << kShapeBits) - 1));
  }

  const Box<T>& box_of(Item item) const { return boxes_[index_of(item)]; }

  // False if the boxes cannot be told apart.
  bool fit(const Item* items, uint32_t count, Code& code) const {
    // One scale cannot suit both tall and wide boxes, so a mixture is first split by shape.
    const uint32_t samples = lesser(count / 4, 64u);
    int sum = 0, least = INT32_MAX, most = INT32_MIN;
    for (uint32_t i = 0; i < samples; ++i) {
      const int aspect = aspect_of(box_of(items[i * (count / samples)]));
      sum += aspect, least = lesser(least, aspect), most = greater(most, aspect);
    }
    code.by_shape = most - least > 10 * 256 && shape_of(least) != shape_of(most);
    code.bits = kShapeBits;
    if (code.by_shape) return true;

    Point low = point_of(box_of(items[0])), high = low;
    for (uint32_t i = 1; i < count; ++i) {
      const Point point = point_of(box_of(items[i]));
      for (int axis = 0; axis < 4; ++axis) {
        low.at[axis] = lesser(low.at[axis], point.at[axis]);
        high.at[axis] = greater(high.at[axis], point.at[axis]);
      }
    }
    const double typical_aspect = exp2(clamped(sum / (256.0 * samples), -200.0, 200.0));
    double sides[4];
    int used[4] = {};
    for (int axis = 0; axis < 4; ++axis) {
      const T side = high.at[axis] - low.at[axis], scale = T((1 << kAxisBits) - 1) / side;
      const bool usable = is_finite(scale);
      code.origin[axis] = low.at[axis];
      code.scale[axis] = usable ? scale : 0;
      sides[axis] = usable ? side * (axis % 2 ? typical_aspect : 1) : 0;
    }
    const int wanted = count <= kFewItems ? 12
                       : count < 2048     ? 2 * bit_width(count) - 2
                       : count < 200000   ? 22
                                          : kMostBits;
    for (code.bits = 0; code.bits < wanted; ++code.bits) {
      int axis = 0;
      for (int other = 1; other < 4; ++other) axis = sides[other] > sides[axis] ? other : axis;
      if (sides[axis] == 0 || used[axis] == kAxisBits) break;
      code.axis[code.bits] = uint8_t(axis);
      code.place[code.bits] = uint8_t(kAxisBits - ++used[axis]);
      sides[axis] /= 2;
    }
    return code.bits > 0;
  }

  void encode_shapes(Item* items, uint32_t count) const {
    for (uint32_t i = 0; i < count; ++i) {
      items[i] = make_item(shape_of(aspect_of(box_of(items[i]))), index_of(items[i]));
    }
  }

  void encode(Item* items, uint32_t count, const Code& code) const {
    constexpr uint32_t kBatch = 32;
    for (uint32_t first = 0; first < count; first += kBatch) {
      Box<T> batch[kBatch];
      for (uint32_t i = 0; i < kBatch; ++i) batch[i] = box_of(items[lesser(first + i, count - 1)]);
      int32_t cells[4][kBatch];
      for (uint32_t i = 0; i < kBatch; ++i) {
        const Point point = point_of(batch[i]);
        for (int axis = 0; axis < 4; ++axis) {
          const int32_t cell = int32_t((point.at[axis] - code.origin[axis]) * code.scale[axis]);
          cells[axis][i] = lesser(cell, (1 << kAxisBits) - 1);
        }
      }
      Vector<int32_t> keys[kBatch / kLanes<int32_t>] = {};
      for (int bit = 0; bit < code.bits; ++bit) {
        const int32_t *cell = cells[code.axis[bit]], probe = 1 << code.place[bit];
        for (Vector<int32_t>& key : keys) {
          key = key + key - ((read_lanes(cell) & probe) == probe);
          cell += kLanes<int32_t>;
        }
      }
      uint32_t flat[kBatch];
      memcpy(flat, keys, sizeof(flat));
      Item* out = items + first;
      const uint32_t size = lesser(kBatch, count - first);
      for (uint32_t i = 0; i < size; ++i) out[i] = make_item(flat[i], index_of(out[i]));
    }
  }

  const Box<T>* boxes_;
  Worker& worker_;
};

}  // namespace flashnms::cpu::FLASHNMS_ISA

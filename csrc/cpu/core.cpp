// The plain algorithms.
#include "core.h"

#include <algorithm>
#include <string_view>
#include <vector>

namespace flashnms::cpu {
namespace {

using Ranked = std::vector<std::pair<uint64_t, uint32_t>>;  // (key, id)

template <class Shape, class Source>
std::vector<uint32_t> greedy(const Source& in, int64_t image, const Ranked& ranked,
                             const Overlap& overlap, int64_t limit, int64_t* keepers) {
  std::vector<uint32_t> kept;
  std::vector<Shape> shapes;
  std::vector<uint64_t> labels;
  for (const auto& [key, id] : ranked) {
    if (int64_t(kept.size()) == limit) break;
    const Shape shape = in.template shape<Shape>(image, id);
    const uint64_t label = in.label(image, id);
    size_t k = 0;
    while (k < kept.size() &&
           !(labels[k] == label &&
             overlaps(shapes[k], shape, overlap.metric, typename Shape::Real(overlap.threshold)))) {
      ++k;
    }
    if (k == kept.size()) kept.push_back(id), shapes.push_back(shape), labels.push_back(label);
    if (keepers) keepers[id] = kept[k];
  }
  return kept;
}

template <class T>
void merge_as(const Candidates& in, const Keep& keep, MergeMode mode, Box<T>* out) {
  std::vector<Merge> merges(in.count);
  const auto box = [&](int64_t id) { return in.shape<Box<T>>(0, uint32_t(id)); };
  for (int64_t k = 0; k < *keep.counts; ++k) {
    merges[keep.indices[k]] = Merge::start(box(keep.indices[k]), mode);
  }
  for (int64_t id = 0; id < in.count; ++id) {
    const double score = load<double>(in.scores, in.score_offset(0, id));
    merges[keep.keepers[id]].add(box(keep.keepers[id]), box(id), score, mode);
  }
  for (int64_t k = 0; k < *keep.counts; ++k) {
    out[k] = merges[keep.indices[k]].result(box(keep.indices[k]), mode);
  }
}

template <class T, class S>
void soft_as(const Candidates& in, const Decay& decay, const Keep& keep, S* out) {
  using Entry = std::pair<S, uint32_t>;
  const auto better = [](Entry a, Entry b) {
    return a.first > b.first || (a.first == b.first && a.second < b.second);
  };
  const auto gone = [&](Entry entry) { return !(entry.first > S(decay.score_threshold)); };
  std::vector<Entry> live, picks;
  for (uint32_t id = 0; id < in.count; ++id) {
    live.push_back({load<S>(in.scores, in.score_offset(0, id)), id});
  }
  while (live.erase(std::remove_if(live.begin(), live.end(), gone), live.end()), !live.empty()) {
    std::swap(*std::min_element(live.begin(), live.end(), better), live.back());
    picks.push_back(live.back());
    live.pop_back();
    const uint32_t pick = picks.back().second;
    for (auto& [score, id] : live) {
      if (in.label(0, id) != in.label(0, pick)) continue;
      score *= S(decay_factor(in.shape<Box<T>>(0, pick), in.shape<Box<T>>(0, id), decay));
    }
  }
  std::sort(picks.begin(), picks.end(), better);
  *keep.counts = std::min<int64_t>(picks.size(), keep.limit);
  for (int64_t k = 0; k < *keep.counts; ++k) {
    out[k] = picks[k].first;
    keep.indices[k] = picks[k].second;
  }
}

}  // namespace

void nms(const Candidates& in, const Overlap& overlap, const Keep& keep, const Host&) {
  const auto run = in.rotated                  ? greedy<RotatedBox, Candidates>
                   : is_single(in.boxes.dtype) ? greedy<Box<float>, Candidates>
                                               : greedy<Box<double>, Candidates>;
  for (int64_t image = 0; image < in.images; ++image) {
    Ranked ranked;
    for (uint32_t id = 0; id < in.valid(image); ++id) {
      if (in.passing.holds(in.key(image, id))) ranked.push_back({in.key(image, id), id});
    }
    std::sort(ranked.begin(), ranked.end());
    const auto kept = run(in, image, ranked, overlap, keep.limit, keep.keepers);
    int64_t* row = keep.indices + image * keep.limit;
    std::copy(kept.begin(), kept.end(), row);
    if (keep.pad) std::fill(row + kept.size(), row + keep.limit, -1);
    keep.counts[image] = kept.size();
  }
}

void merge(const Candidates& in, const Keep& keep, MergeMode mode, void* boxes, const Host&) {
  if (is_single(in.boxes.dtype)) return merge_as(in, keep, mode, static_cast<Box<float>*>(boxes));
  merge_as(in, keep, mode, static_cast<Box<double>*>(boxes));
}

void soft_nms(const Candidates& in, const Decay& decay, const Keep& keep, void* scores,
              const Host&) {
  const bool single = is_single(in.boxes.dtype);
  if (is_single(in.scores.dtype)) {
    (single ? soft_as<float, float> : soft_as<double, float>)(in, decay, keep, (float*)scores);
  } else {
    (single ? soft_as<float, double> : soft_as<double, double>)(in, decay, keep, (double*)scores);
  }
}

void postprocess(const Head& head, const Overlap& overlap, const Detections& out, const Host&) {
  const auto run =
      is_single(head.boxes.dtype) ? greedy<Box<float>, Head> : greedy<Box<double>, Head>;
  for (int64_t image = 0; image < head.images; ++image) {
    Ranked ranked;
    const auto offer = [&](uint64_t key, int64_t anchor, int64_t cls) {
      if (head.wanted && !(head.wanted[cls / 32] >> cls % 32 & 1)) return;
      ranked.push_back({key, uint32_t(anchor * head.classes + cls)});
    };
    for (int64_t anchor = 0; anchor < head.anchors; ++anchor) {
      int64_t best = -1;
      uint64_t best_key = 0;
      for (int64_t cls = 0; cls < head.classes; ++cls) {
        const uint64_t key = score_key(head.scores, head.score_offset(image, anchor, cls));
        if (!head.passing.holds(key)) continue;
        if (head.multi_label) {
          offer(key, anchor, cls);
        } else if (best < 0 || key < best_key) {
          best = cls, best_key = key;
        }
      }
      if (best >= 0) offer(best_key, anchor, best);
    }
    std::sort(ranked.begin(), ranked.end());
    ranked.resize(std::min<size_t>(ranked.size(), head.top_k));
    const auto kept = run(head, image, ranked, overlap, out.limit, nullptr);
    out.counts[image] = kept.size();
    for (int64_t slot = 0; slot < out.limit; ++slot) {
      write_detection(head, out, image, slot, slot < out.counts[image] ? int64_t(kept[slot]) : -1);
    }
  }
}

}  // namespace flashnms::cpu

#pragma GCC visibility push(default)
extern "C" {
const char* flashnms_cpu_isa() { return "baseline"; }
int flashnms_cpu_set_isa(const char* name) { return std::string_view(name) == "baseline"; }
const char* flashnms_cpu_last_path() { return "scan"; }
int flashnms_cpu_force_path(const char* name) {
  return std::string_view(name) == "auto" || std::string_view(name) == "scan";
}
}
#pragma GCC visibility pop

// A merge sort of each image's entries: blocks sort chunks in shared memory, and each later launch
// merges up to kMergeWays runs by letting every entry count the entries that precede it.
//
// CUB's device-wide sort needs its length on the host, which postprocess() does not have, and its
// segmented sort gives an image one block. This one serves every caller, reads the scores in
// place, and ranks 16,384 boxes in two launches and a million in four.
#include <utility>

#include "sort.cuh"
#include "tuning.h"

namespace flashnms::gpu {
namespace {

struct ChunkJob {
  Candidates in;  // Where the entries come from, if it has scores. Else the lists hold them.
  Lists lists;
  uint32_t chunk, blocks_per_image;
};

// A bitonic network over a power of two. Ends with a barrier.
template <class E>
FLASHNMS_DEVICE void sort_in_block(E* entries, uint32_t size) {
  for (uint32_t span = 2; span <= size; span *= 2) {
    for (uint32_t stride = span / 2; stride > 0; stride /= 2) {
      for (uint32_t pair = threadIdx.x; pair < size / 2; pair += kBlock) {
        const uint32_t i = 2 * pair - (pair & (stride - 1));
        const E a = entries[i], b = entries[i + stride];
        if ((b < a) == ((i & span) == 0)) {
          entries[i] = b;
          entries[i + stride] = a;
        }
      }
      // At strides up to 32, a warp keeps to its own 64 entries.
      const uint32_t next_stride = stride > 1 ? stride / 2 : span;
      if (stride > 32 || next_stride > 32) {
        __syncthreads();
      } else {
        __syncwarp();
      }
    }
  }
  __syncthreads();
}

template <class E>
__global__ void __launch_bounds__(kBlock) sort_chunks(const ChunkJob job) {
  struct Shared {
    E entries[kSortChunk];
  };
  E* chunk = shared<Shared>().entries;
  const int64_t image = blockIdx.x / job.blocks_per_image;
  const uint32_t length = job.lists.length(image);
  E* list = job.lists.template entries<E>(image);

  for (uint32_t first = blockIdx.x % job.blocks_per_image * job.chunk; first < length;
       first += job.blocks_per_image * job.chunk) {
    const uint32_t count = lesser(length - first, job.chunk);
    const uint32_t size = count > 1 ? 2u << (31 - __clz(count - 1)) : 1;
    // A thread loads and stores the same slots, so no barrier is owed between chunks.
    for (uint32_t i = threadIdx.x; i < size; i += kBlock) {
      chunk[i] = i >= count           ? E::last()
                 : job.in.scores.data ? entry_of<E>(job.in, image, first + i)
                                      : list[first + i];
    }
    __syncthreads();
    sort_in_block(chunk, size);
    for (uint32_t i = threadIdx.x; i < count; i += kBlock) list[first + i] = chunk[i];
  }
}

struct MergeJob {
  Lists from, to;
  uint32_t run, ways, blocks_per_image;
};

template <class E>
__global__ void __launch_bounds__(kBlock) merge_runs(const MergeJob job) {
  const int64_t image = blockIdx.x / job.blocks_per_image;
  const uint32_t length = job.from.length(image);
  const E* from = job.from.template entries<E>(image);

  for (uint32_t i = blockIdx.x % job.blocks_per_image * kBlock + threadIdx.x; i < length;
       i += job.blocks_per_image * kBlock) {
    const E entry = from[i];
    const uint32_t own_way = i / job.run % job.ways;
    const uint32_t first = (i / job.run - own_way) * job.run;

    // The searches advance in step, so that their loads are in flight together.
    uint32_t found[kMergeWays], end[kMergeWays];
    uint32_t place = first + i % job.run, start = first;
#pragma unroll
    for (uint32_t way = 0; way < kMergeWays; ++way) {
      const uint32_t stop = lesser(start + job.run, length);
      found[way] = start;
      end[way] = way < job.ways && way != own_way ? stop : start;
      place -= start;
      start = stop;
    }
    for (uint32_t step = job.run < length ? 1u << (31 - __clz(job.run)) : 0; step; step /= 2) {
      E probes[kMergeWays];
#pragma unroll
      for (int way = 0; way < kMergeWays; ++way) {
        probes[way] = found[way] + step <= end[way] ? from[found[way] + step - 1] : entry;
      }
#pragma unroll
      for (int way = 0; way < kMergeWays; ++way) found[way] += probes[way] < entry ? step : 0;
    }
#pragma unroll
    for (int way = 0; way < kMergeWays; ++way) place += found[way];
    job.to.template entries<E>(image)[place] = entry;
  }
}

// The fewest ways that merge `runs` runs in as few passes as kMergeWays would.
uint32_t merge_ways(int64_t runs) {
  const auto passes = [runs](int64_t ways) {
    int count = 0;
    for (int64_t merged = 1; merged < runs; merged *= ways) ++count;
    return count;
  };
  uint32_t ways = kMergeWays;
  while (ways > 2 && passes(ways - 1) == passes(kMergeWays)) --ways;
  return ways;
}

template <class E>
Lists sort_entries(const Candidates& in, Lists lists, Context& context) {
  // Enough blocks to fill the GPU, not one for every chunk that a short list could have had.
  const int64_t share = greater<int64_t>(4 * context.multiprocessors() / lists.images, 1);
  const uint32_t chunk = uint32_t(tuning.sort_chunk);
  const int64_t chunks = ceil_div(lists.capacity, chunk);
  const uint32_t sorters = uint32_t(lesser(share, chunks));
  context.launch(sort_chunks<E>, lists.images * sorters, kBlock,
                 ChunkJob{in, lists, chunk, sorters});
  if (chunks == 1) return lists;

  Lists spare = lists;
  spare.words = context.array<uint32_t>(lists.images * lists.capacity * E::kWords);
  const uint32_t mergers = uint32_t(lesser(share, ceil_div(lists.capacity, kBlock)));
  const uint32_t ways = merge_ways(chunks);
  for (int64_t run = chunk; run < lists.capacity; run *= ways) {
    context.launch(merge_runs<E>, lists.images * mergers, kBlock,
                   MergeJob{lists, spare, uint32_t(run), ways, mergers});
    std::swap(lists, spare);
  }
  return lists;
}

Lists sort_any(const Candidates& in, const Lists& lists, Context& context) {
  return lists.entry_words == 2 ? sort_entries<Entry<1>>(in, lists, context)
                                : sort_entries<Entry<2>>(in, lists, context);
}

}  // namespace

Lists rank(const Candidates& in, Context& context) {
  return sort_any(in, Lists::carve(context, in.scores.dtype, in.images, in.count), context);
}

Lists sort(const Lists& lists, Context& context) { return sort_any({}, lists, context); }

}  // namespace flashnms::gpu

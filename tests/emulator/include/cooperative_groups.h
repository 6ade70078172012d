#pragma once

#include "../machine.h"

namespace cooperative_groups {

struct grid_group {
  void sync(emulator::Site site = {}) const { emulator::grid_barrier(site); }
};

inline grid_group this_grid() { return {}; }

}  // namespace cooperative_groups

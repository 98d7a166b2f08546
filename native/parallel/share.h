// Parallel loops for kernels that are also called on tiny arrays.
#pragma once

#include <cstdint>

#include "parallel/team.h"

namespace fluxlet {

// `work` counts vector instructions, roughly. Less than this is done before a helper has woken.
constexpr int64_t kWorthSharing = 50'000;

inline int64_t threads_for(const Team& team, int64_t work) {
  return work < kWorthSharing ? 1 : team.threads();
}

// `team.for_each`, or a plain loop if all items together are little work.
template <class Body>
void share(Team& team, int64_t work, int64_t count, const Body& body) {
  if (work >= kWorthSharing) return team.for_each(count, body);
  for (int64_t item = 0; item < count; ++item) body(item);
}

}  // namespace fluxlet

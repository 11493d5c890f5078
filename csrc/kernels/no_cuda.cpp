#include "kernels/device.h"

namespace instep {

const char* cuda_kernels_status() {
  return INSTEP_NO_CUDA_BECAUSE;
}

bool launch(const PackJob&, int, void*) {
  return false;
}

uint64_t* new_suspect_cell() {
  return nullptr;
}

}  // namespace instep

#include "kernels/common/ivf/calibration.h"
#include "kernels/common/ivf/probes.h"
#include "kernels/cuda/each.cuh"

namespace ivf = torch_knn::ivf;

TORCH_KNN_TEAMS(ivf::ChooseFirstProbes);
TORCH_KNN_TEAMS(ivf::ChooseMoreProbes);
TORCH_KNN_TEAMS(ivf::MeasureNeeds);
TORCH_KNN_TEAMS(ivf::MeasureReading);

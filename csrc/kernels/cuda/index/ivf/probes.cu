#include "kernels/common/index/ivf/calibration.h"
#include "kernels/common/index/ivf/probes.h"
#include "kernels/cuda/core/parallel_for.cuh"

namespace ivf = torch_knn::ivf;

TORCH_KNN_TEAMS(ivf::ChooseFirstProbes);
TORCH_KNN_TEAMS(ivf::ChooseMoreProbes);
TORCH_KNN_TEAMS(ivf::MeasureNeeds);
TORCH_KNN_TEAMS(ivf::MeasureReading);

#include "kernels/common/index/ivf/calibration.h"
#include "kernels/common/index/ivf/exact.h"
#include "kernels/common/index/ivf/id_table.h"
#include "kernels/common/index/ivf/probes.h"
#include "kernels/common/index/ivf/quantise.h"
#include "kernels/common/index/ivf/rotation.h"
#include "kernels/cuda/core/parallel_for.cuh"

namespace ivf = torch_knn::ivf;

TORCH_KNN_FOR(ivf::DecodeRows);
TORCH_KNN_FOR(ivf::FindIds);
TORCH_KNN_FOR(ivf::SetIds);
TORCH_KNN_FOR(ivf::MoveIds);
TORCH_KNN_FOR(ivf::InsertSlots);
TORCH_KNN_FOR(ivf::LabelSlots);
TORCH_KNN_FOR(ivf::MarkPresentIds);
TORCH_KNN_TEAMS(ivf::NoteVisits);
TORCH_KNN_TEAMS(ivf::QuantiseRows);
TORCH_KNN_TEAMS(ivf::RotateRows);
TORCH_KNN_TEAMS(ivf::CountRows);
TORCH_KNN_TEAMS(ivf::DecodeRun);
TORCH_KNN_TEAMS(ivf::ChooseFirstProbes);
TORCH_KNN_TEAMS(ivf::ChooseMoreProbes);
TORCH_KNN_TEAMS(ivf::MeasureNeeds);
TORCH_KNN_TEAMS(ivf::MeasureReading);

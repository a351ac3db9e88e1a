#pragma once

#define TORCH_KNN_API __attribute__((visibility("default")))
